"""What the engine does otherwise on a device. `make test-device` runs the other half of each."""

import llama_cpp

from tests.conftest import ON_DEVICE
from tests.engine.conftest import start
from tests.engine.rig import join, words
from tests.support.assets import llama_cpp_source

__all__ = ["start"]


def test_only_a_cpu_reads_in_blocks_and_drops_idle_sequences(start):
    rig = start("attention", batch_size=512)
    assert rig.engine.memory.is_on_host != ON_DEVICE
    first = rig.ask(words(100, 1))
    rig.ask(words(20, 2))
    kept = [len(sequence.tokens) for sequence in rig.engine._live._sequences]
    assert (100 in kept) == ON_DEVICE
    rig.ask(join(first.tokens, words(900, 3)))
    assert rig.batches[0] == [512 if ON_DEVICE else 156]


def test_parallel_replies_are_saved_in_one_copy_each(start, monkeypatch):
    rig, copy, copies = start("attention"), llama_cpp.llama_state_seq_get_data_ext, []
    counted = lambda *given: copies.append(given) or copy(*given)  # noqa: E731
    monkeypatch.setattr(llama_cpp, "llama_state_seq_get_data_ext", counted)
    with rig.together():
        clients = [rig.submit(words(20, seed), words(40, seed + 4)) for seed in range(4)]
    assert [1, 1, 1, 1] in rig.batches and len(copies) == 4
    rig.assert_exact(*clients)


def test_llama_cpp_gathers_a_sequences_scattered_cells_in_one_transfer():
    """Strata relies on this, and can run none of the three."""
    source = llama_cpp_source()
    context = (source / "src/llama-context.cpp").read_text()
    assert "ggml_backend_tensor_get_n(" in context and "ggml_backend_tensor_set_n(" in context
    for file in ("cuda/ggml-cuda.cu", "metal/ggml-metal.cpp", "vulkan/ggml-vulkan-buffers.cpp"):
        text = (source / f"ggml/src/ggml-{file}").read_text()
        assert "_get_tensor_n," in text and "_set_tensor_n," in text
