"""Fitting, on the shapes of real models at about 4.8 bits a weight, and on the fixtures."""

import pytest

from strata.engine.setup.fit import apply, fitted
from strata.engine.setup.fit.choice import FreeMemory, Requested, fit
from strata.engine.setup.fit.shape import Layer, NeededMemory, Shape
from strata.engine.setup.sizing import sized
from strata.errors import StartupError
from strata.llama.devices import Gpu
from strata.settings import MIB, Settings
from strata.system import machine
from tests.devices.estimate import assert_close, compare
from tests.engine.rig import MEMORIES
from tests.support.assets import scripted

GIB = 1024 * MIB
CARDS = {"8": [8], "12": [12], "24": [24], "2x24": [24, 24]}


def shape(blocks, width, vocabulary, weights, experts, every, token_bytes, other_state_bytes):
    """Each `every`th block attends to all of the context. The others have a fixed state."""

    def needed(tokens):
        attends = (index % every == every - 1 for index in range(blocks))
        state = [(tokens + 2048) * token_bytes if yes else other_state_bytes for yes in attends]
        return NeededMemory(
            tokens, (*state, 0), 200 * MIB + 2048 * tokens, 20 * MIB + 2048 * tokens
        )

    table = width * vocabulary * 6 // 10
    block = Layer(weights * 6 // 10, experts * 6 // 10)
    layers = (*[block] * blocks, Layer(table))
    return Shape(layers, {"CPU": table}, needed(4096), needed(65536))


MODELS = {
    # Qwen3.5-27B and -35B-A3B, with a recurrent state for each of nine sequences.
    "dense": shape(64, 5120, 248320, 381_000_000, 0, 4, 4096, 9 * 3_270_000),
    "experts": shape(40, 2048, 248320, 36_000_000, 256 * 3 * 2048 * 512, 4, 2048, 9 * 2_200_000),
    # Gemma 4 31B, with a window of 1,024 for each of five.
    "gemma": shape(60, 5376, 262144, 488_000_000, 0, 6, 8192, 5632 * 16384),
}


def free_memory(cards, ram_gib=64, **more):
    """A desktop and the margin take 1.5 GiB of each card."""
    gpus = {f"GPU{index}": int((size - 1.5) * GIB) for index, size in enumerate(cards)}
    return FreeMemory(gpus, int(ram_gib * GIB), **more)


def outcome(model, free, **requested):
    chosen = fit(MODELS[model], free, Requested(**requested))
    return chosen.context_tokens, chosen.placement.gpu_layers, chosen.placement.host_expert_layers


@pytest.mark.parametrize(
    ("model", "cards", "expected"),
    [
        ("dense", "8", (40960, 21, 0)),
        ("dense", "12", (36864, 36, 0)),
        ("dense", "24", (65536, 65, 0)),
        ("dense", "2x24", (65536, 65, 0)),
        ("experts", "8", (65536, 41, 33)),
        ("experts", "12", (65536, 41, 24)),
        ("experts", "24", (65536, 41, 0)),
        ("experts", "2x24", (65536, 41, 0)),
        ("gemma", "8", (40960, 14, 0)),
        ("gemma", "12", (32768, 25, 0)),
        ("gemma", "24", (36864, 55, 0)),
        ("gemma", "2x24", (65536, 61, 0)),
    ],
)
def test_it_takes_the_fastest_placement_that_fits(model, cards, expected):
    free = free_memory(CARDS[cards])
    chosen = fit(MODELS[model], free, Requested())
    assert all(chosen.usage[name].total_bytes <= size for name, size in free.gpu_bytes.items())
    assert not (chosen.overfills_gpu or chosen.pages_weights)
    tokens, layers, moved = outcome(model, free)
    assert (tokens, layers, moved) == expected
    better = {"gpu_layers": layers + 1} if layers < len(MODELS[model].layers) else {}
    if moved:
        better = {"gpu_layers": layers, "host_expert_layers": moved - 1}
    if better:
        other = fit(MODELS[model], free, Requested(**better))
        assert other.overfills_gpu or other.context_tokens < (tokens if moved else 32768)


def test_context_goes_before_layers_down_to_the_floor():
    tokens, layers, _ = outcome("dense", free_memory([20.5]))
    assert 32768 < tokens < 65536 and layers == 65
    assert (
        outcome("gemma", free_memory([24]), floor_tokens=4096)[1]
        > outcome("gemma", free_memory([24]))[1]
    )


def test_two_cards_are_filled_by_the_size_of_their_layers():
    chosen = fit(MODELS["experts"], free_memory([8, 8]), Requested())
    first, second = chosen.placement.split.values()
    assert first > 2 * second
    assert chosen.placement.host_expert_layers < outcome("experts", free_memory([8]))[2] - 10


def test_explicit_flags_win():
    assert outcome("dense", free_memory([24]), gpu_layers=10)[1] == 10
    assert outcome("experts", free_memory([24]), host_expert_layers=7)[1:] == (41, 7)
    assert outcome("experts", free_memory([8]), gpu_layers=99) == outcome(
        "experts", free_memory([8])
    )
    tight = fit(MODELS["dense"], free_memory([17]), Requested(gpu_layers=99))
    assert tight.overfills_gpu and tight.context_tokens == 4096
    chosen = fit(MODELS["dense"], free_memory([24, 24]), Requested(shares=[3, 1]))
    assert list(chosen.placement.split.values()) == [49, 16]


def test_without_a_gpu_the_context_follows_the_ram():
    assert outcome("dense", free_memory([], 64)) == (65536, 0, 0)
    assert 4096 < outcome("dense", free_memory([], 18))[0] < 32768
    assert fit(MODELS["dense"], free_memory([], 12), Requested()).pages_weights


def test_a_gpu_that_shares_the_ram_is_counted_against_it():
    apart = outcome("dense", free_memory([32], 20))
    assert outcome("dense", free_memory([32], 20, sharing=frozenset({"GPU0"})))[0] < apart[0]


@pytest.mark.parametrize(("ram_gib", "may_page"), [(0.5, True), (4, False)])
def test_where_nothing_fits_it_says_what_is_needed_and_what_is_free(ram_gib, may_page):
    sizes = (
        rf"[\d,]+ MiB of GPU0 \(6,656 MiB are free\) and [\d,]+ MiB of RAM \({ram_gib * 1024:,.0f}"
    )
    with pytest.raises(StartupError, match=f"context of 4,096 tokens it needs {sizes}"):
        fit(MODELS["gemma"], free_memory([8], ram_gib), Requested(may_page=may_page))


@pytest.mark.parametrize("memory", [*MEMORIES, "experts"])
def test_the_estimate_for_a_cpu_is_within_a_tenth(memory):
    assert_close(compare(scripted(memory), "-c", 16384))


def test_a_fixture_is_fitted_to_the_ram_unless_that_is_off(monkeypatch):
    def context(free_mib, **settings):
        monkeypatch.setattr(machine, "free_bytes", lambda: (512 + free_mib) * MIB)
        return fitted(Settings(model=scripted("attention"), **settings)).ctx_size

    monkeypatch.setattr(machine, "free_swap_bytes", lambda: 0)
    assert context(4000) == 65536 > context(300) > 4096
    assert context(1, fit=False) is None
    with pytest.raises(StartupError, match=r"65,536 tokens it needs .* --fit off"):
        context(300, ctx_size=65536)


@pytest.mark.parametrize(
    ("free_gib", "checkpoint_mib", "expected"),
    [
        (16, 50, (8192, 2048)),
        (16, 800, (8192, 26624)),
        (64, 800, (32768, 8192)),
        (0, 0, (256, 2048)),
        (0, 150, (256, 32768)),
    ],
)
def test_the_caches_defaults_follow_the_ram_and_a_checkpoint(free_gib, checkpoint_mib, expected):
    def chosen(**given):
        settings = Settings(model=scripted(), **given)
        settings = sized(settings, free_gib * GIB, checkpoint_mib * MIB, 65536)
        return settings.cache_ram_mib, settings.checkpoint_every

    assert chosen() == expected
    assert chosen(cache_ram_mib=0, checkpoint_every=5) == (0, 5)


def test_an_integrated_gpu_is_left_out_if_the_weights_must_be_paged(monkeypatch):
    def gpus(total_bytes):
        return [Gpu(0, "GPU0", "", "Vulkan", "GPU0", "", True, total_bytes, total_bytes)]

    monkeypatch.setattr(apply, "shape_of", lambda *_: MODELS["experts"])
    monkeypatch.setattr(machine, "free_bytes", lambda: 12 * GIB)
    monkeypatch.setattr(machine, "total_bytes", lambda: 16 * GIB)
    shared = apply._placed(Settings(model=scripted()), gpus(8 * GIB))
    assert (shared.device, shared.load_mode, shared.repack) == (("none",), "mmap", False)
    reserved = apply._placed(Settings(model=scripted()), gpus(96 * GIB))
    assert (reserved.n_gpu_layers, reserved.ctx_size, reserved.load_mode) == (41, 65536, "auto")
