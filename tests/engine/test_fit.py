"""Fitting, on the shapes of real models at about 4.8 bits a weight, and on the fixtures."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from strata.engine.setup import head_file
from strata.engine.setup.fit import apply, fitted, measure, room
from strata.engine.setup.fit.choice import FreeMemory, Requested, Shortage, fit
from strata.engine.setup.fit.shape import Layer, NeededMemory, Shape
from strata.engine.setup.sizing import sized
from strata.errors import StartupError
from strata.llama.devices import Gpu
from strata.llama.usage import mapped_bytes
from strata.settings import MIB, Settings
from strata.system import machine
from tests.devices.estimate import assert_close, load
from tests.engine.rig import MEMORIES
from tests.support.assets import scripted

GIB = 1024 * MIB
# Blocks, width, vocabulary, a block's weights and experts, every how many blocks one attends to
# all of the context, its bytes a token, and the others' bytes a sequence.
MODELS = {
    # Qwen3.5-27B and -35B-A3B, Gemma 4 31B, and Qwen3-14B with a longer context.
    "dense": (64, 5120, 248320, 381_000_000, 0, 4, 4096, 2 * 3_270_000),
    "experts": (40, 2048, 248320, 36_000_000, 256 * 3 * 2048 * 512, 4, 2048, 2 * 2_200_000),
    "gemma": (60, 5376, 262144, 488_000_000, 0, 6, 8192, 1024 * 16384),
    "attention": (40, 5120, 151936, 330_000_000, 0, 1, 4096, 0),
}


def shape(model, parallel=4, ubatch_size=None, ctx_size=None):
    blocks, width, vocabulary, weights, experts, every, token_bytes, own_bytes = MODELS[model]

    def needed(tokens):
        attends = (index % every == every - 1 for index in range(blocks))
        others = (parallel + 1) * own_bytes
        state = [(tokens + 2048) * token_bytes if yes else others for yes in attends]
        pieces = (ubatch_size or 512) // 512
        compute = ((size * MIB + 2048 * tokens) * pieces for size in (200, 20))
        return NeededMemory(tokens, (*state, 0), *compute)

    table = width * vocabulary * 6 // 10
    layers = (*[Layer(weights * 6 // 10, experts * 6 // 10)] * blocks, Layer(table))
    measured = needed(4096), needed(262144)
    return Shape(layers, {"CPU": table}, measured, ctx_size or 4096, ctx_size or 262144)


def free_memory(cards, ram_gib=64, **more):
    """A desktop and the margin take 1.5 GiB of each card."""
    gpus = {f"GPU{index}": int((size - 1.5) * GIB) for index, size in enumerate(cards)}
    return FreeMemory(gpus, int(ram_gib * GIB), **more)


def outcome(model, free, **requested):
    chosen = fit(shape(model), free, Requested(**requested))
    return chosen.context_tokens, chosen.placement.gpu_layers, chosen.placement.host_expert_layers


def card(gib, name="GPU0", backend="CUDA", is_integrated=False):
    uploads = backend != "MTL" and not is_integrated
    size = int(gib * GIB)
    return Gpu(0, name, "", backend, name, "", is_integrated, size, size, uploads)


@pytest.fixture
def placed(monkeypatch):
    """All of fitting, on a made-up machine."""

    def placed(model, *gpus, ram_gib=60, total_gib=64, **settings):
        def shape_of(given, _placed):
            return shape(model, given.parallel, given.ubatch_size, given.ctx_size)

        monkeypatch.setattr(apply, "shape_of", shape_of)
        monkeypatch.setattr(machine, "free_bytes", lambda: int(ram_gib * GIB))
        monkeypatch.setattr(machine, "total_bytes", lambda: total_gib * GIB)
        monkeypatch.setattr(machine, "free_swap_bytes", lambda: 0)
        return apply._placed(Settings(model=scripted(), **settings), gpus)

    return placed


@pytest.mark.parametrize(
    ("model", "cards", "expected"),
    [
        ("dense", [8], (49152, 20, 0)),
        ("dense", [12], (57344, 33, 0)),
        ("dense", [24], (98304, 65, 0)),
        ("dense", [24, 24], (262144, 65, 0)),
        ("experts", [8], (65536, 41, 33)),
        ("experts", [12], (65536, 41, 25)),
        ("experts", [24], (118784, 41, 0)),
        ("experts", [24, 24], (262144, 41, 0)),
        ("gemma", [12], (49152, 24, 0)),
        ("gemma", [24], (49152, 54, 0)),
        ("gemma", [24, 24], (262144, 61, 0)),
    ],
)
def test_it_takes_the_fastest_placement_that_fits(model, cards, expected):
    free = free_memory(cards)
    chosen = fit(shape(model), free, Requested())
    assert all(chosen.usage[name].total_bytes <= size for name, size in free.gpu_bytes.items())
    assert not any(chosen.trouble)
    tokens, layers, moved = outcome(model, free)
    assert (tokens, layers, moved) == expected
    if moved:
        assert outcome(model, free, gpu_layers=layers, host_expert_layers=moved - 1)[0] < 65536
    elif layers < len(shape(model).layers):
        assert outcome(model, free, gpu_layers=layers + 1)[0] < 49152
    elif tokens < 262144:
        longer = fit(shape(model, ctx_size=tokens + 4096), free, Requested())
        assert longer.placement.gpu_layers < layers or longer.placement.host_expert_layers


def test_context_goes_after_experts_and_before_layers():
    tokens, layers, _ = outcome("dense", free_memory([21.5]))
    assert 49152 <= tokens < 65536 and layers == 65
    tokens, _, moved = outcome("experts", free_memory([22.5]))
    assert tokens == 65536 and 0 < moved < 5
    tokens, layers, moved = outcome("experts", free_memory([4.65]))
    assert 49152 <= tokens < 65536 and (layers, moved) == (41, 40)


def test_a_given_floor_counts_for_experts_and_layers(placed):
    assert placed("experts", card(22), fit_ctx=8192).n_cpu_moe == 0
    assert placed("gemma", card(22), fit_ctx=4096).n_gpu_layers == 61


def test_two_cards_are_filled_by_the_size_of_their_layers():
    chosen = fit(shape("experts"), free_memory([8, 8]), Requested())
    first, second = chosen.placement.split.values()
    assert first > 2 * second
    assert chosen.placement.host_expert_layers < outcome("experts", free_memory([8]))[2] - 10


@pytest.mark.parametrize(("split", "device"), [((), "GPU1"), ((3, 1), "GPU1"), ((41, 0), "GPU0")])
def test_a_head_in_its_own_file_goes_to_the_last_card_with_layers(monkeypatch, split, device):
    monkeypatch.setattr(head_file, "Weights", lambda settings, dry_run: settings.device)
    weights = SimpleNamespace(gpus=[card(24), card(1, "GPU1")], gpu_layers=41, is_dry_run=False)
    settings = Settings(model=scripted(), tensor_split=split)
    assert head_file._beside(weights, settings, scripted()) == (device,)


def test_explicit_flags_win():
    assert outcome("dense", free_memory([24]), gpu_layers=10)[1] == 10
    assert outcome("experts", free_memory([24]), host_expert_layers=7)[1:] == (41, 7)
    small = free_memory([8])
    assert outcome("experts", small, gpu_layers=99) == outcome("experts", small)
    tight = fit(shape("dense"), free_memory([17]), Requested(gpu_layers=99))
    assert tight.overfills_gpu and tight.context_tokens == 4096
    chosen = fit(shape("dense"), free_memory([24, 24]), Requested(shares=[3, 1]))
    assert list(chosen.placement.split.values()) == [49, 16]


def test_without_a_gpu_the_context_follows_the_ram():
    assert outcome("dense", free_memory([], 64)) == (262144, 0, 0)
    assert 4096 < outcome("dense", free_memory([], 18))[0] < 32768
    assert fit(shape("dense"), free_memory([], 12), Requested()).shortage is Shortage.PAGES


def test_a_long_context_leaves_ram_for_saved_state():
    chosen = fit(shape("dense"), free_memory([], 32), Requested())
    usage = chosen.usage["CPU"]
    assert chosen.context_tokens > 65536 and 32 * GIB - usage.total_bytes > usage.state_bytes


def test_a_gpu_that_shares_the_ram_is_counted_against_it():
    apart = outcome("dense", free_memory([32], 20))
    assert outcome("dense", free_memory([32], 20, sharing=frozenset({"GPU0"})))[0] < apart[0]


def test_a_mac_has_metals_budget_whatever_ram_is_free(placed):
    chosen = placed("dense", card(24, backend="MTL"), ram_gib=6, total_gib=32)
    assert (chosen.n_gpu_layers, chosen.load_mode) == (65, "auto") and chosen.ctx_size >= 65536


def test_an_integrated_gpu_is_left_out_if_the_weights_must_be_paged(placed):
    shared, reserved = (
        placed("experts", card(gib, is_integrated=True), ram_gib=12, total_gib=16)
        for gib in (8, 96)
    )
    assert (shared.device, shared.load_mode, shared.repack) == (("none",), "mmap", False)
    assert (reserved.n_gpu_layers, reserved.ctx_size, reserved.load_mode) == (41, 262144, "auto")


@pytest.mark.parametrize(
    ("model", "gib", "parallel"),
    [("gemma", 48, 4), ("gemma", 27, 2), ("gemma", 24, 1), ("dense", 21, 2), ("attention", 12, 4)],
)
def test_parallel_is_lowered_first_where_that_gains_and_it_was_not_given(
    placed, model, gib, parallel
):
    chosen, given = (placed(model, card(gib), is_parallel_given=flag) for flag in (False, True))
    assert (chosen.parallel, given.parallel) == (parallel, 4)
    gains = (chosen.n_gpu_layers, chosen.ctx_size) > (given.n_gpu_layers, given.ctx_size)
    assert gains == (parallel < 4)


def test_pieces_are_longer_only_with_experts_in_ram_and_at_no_cost(placed):
    def sizes(*given, **settings):
        chosen = placed(*given, **settings)
        return chosen.batch_size, chosen.ubatch_size, chosen.ctx_size >= 65536

    assert sizes("experts", card(12)) == (2048, 2048, True)
    assert sizes("experts", card(12), batch_size=1024) == (1024, 1024, True)
    assert sizes("experts", card(12), ubatch_size=256) == (2048, 256, True)
    for given in (("experts", card(48)), ("experts", card(4.6)), ("dense", card(24))):
        assert sizes(*given) == (2048, None, True)
    assert sizes("experts") == (512, None, True)


@pytest.mark.parametrize("cards", [[8], [12], [6, 10]])
def test_the_room_of_experts_goes_to_a_cache_of_them(cards):
    free = free_memory(cards)
    chosen = fit(shape("experts"), free, Requested(expert_cache_bytes=None))
    placement = chosen.placement
    assert (chosen.context_tokens, placement.gpu_layers, placement.host_expert_layers) == (
        65536,
        41,
        40,
    )
    left = [size - chosen.usage[name].total_bytes for name, size in free.gpu_bytes.items()]
    assert 0 <= min(left) < MIB and placement.expert_cache_bytes > 2 * GIB


def test_the_cache_of_experts_is_chosen_only_where_it_should_pay(placed):
    chosen = placed("experts", card(12))
    assert chosen.moe_cache_mib > 6000 and (chosen.n_cpu_moe, chosen.load_mode) == (40, "none")
    for gpu, settings in (
        (card(21), {}),
        (card(6), {}),
        (card(12), {"ram_gib": 22}),
        (replace(card(12), uploads=False), {}),
        (card(12), {"moe_cache_mib": 0}),
        (card(12), {"n_cpu_moe": 30}),
        (card(12), {"load_mode": "mmap"}),
    ):
        other = placed("experts", gpu, **settings)
        assert other.n_cpu_moe and not other.moe_cache_mib and other.load_mode != "none", settings


def test_a_given_cache_of_experts_gets_its_room(placed):
    without, given = (placed("experts", card(12), moe_cache_mib=mib) for mib in (0, 2000))
    assert given.moe_cache_mib == 2000 and given.n_cpu_moe - without.n_cpu_moe in (4, 5)


@pytest.mark.parametrize(("ram_gib", "load_mode"), [(1, "auto"), (4.5, "none")])
def test_where_nothing_fits_it_says_what_is_needed_and_what_is_free(placed, ram_gib, load_mode):
    gpu = r"[\d,]+ MiB of GPU0 \(7,168 MiB are free\)"
    ram = rf"[\d,]+ MiB of RAM \({ram_gib * 1024 - 512:,.0f}"
    with pytest.raises(StartupError, match=f"context of 4,096 tokens it needs {gpu} and {ram}"):
        placed("gemma", card(8), ram_gib=ram_gib, load_mode=load_mode)


def test_a_context_that_overfills_a_gpu_gets_the_one_that_fits(placed, caplog):
    placed("dense", card(24), n_gpu_layers=99, ctx_size=1_000_000)
    assert f"-c {placed('dense', card(24)).ctx_size} fits" in caplog.text


@pytest.mark.parametrize(
    ("ram_gib", "state_gib", "is_spare", "fits", "gives_up"),
    [
        (62, 10, True, True, False),
        (30, 12, True, True, True),
        (30, 12, False, False, False),
        # With the state taken for granted, it would be paged both alone and beside the other.
        (30, 16, False, False, False),
        (18, 8, True, False, False),
    ],
)
def test_saved_state_makes_way_for_a_model(
    monkeypatch, ram_gib, state_gib, is_spare, fits, gives_up
):
    """The model wants 22 GiB. The other one takes 2, and leaves `ram_gib` to it and the state."""
    held = SimpleNamespace(ram_bytes=state_gib * GIB)
    budgets = SimpleNamespace(
        usage=lambda: held,
        spare_ram_bytes=lambda: held.ram_bytes * is_spare,
        shrink_ram=lambda most_bytes: setattr(held, "ram_bytes", most_bytes),
    )
    monkeypatch.setattr(room, "shape_of", lambda *_: shape("dense"))
    monkeypatch.setattr(machine, "free_bytes", lambda: ram_gib * GIB - held.ram_bytes)
    settings = Settings(model=scripted(), device=("none",))
    assert room.make_room(settings, {"CPU": 2 * GIB}, True, budgets) == fits
    assert (0 < held.ram_bytes < state_gib * GIB) == gives_up


@pytest.mark.parametrize("memory", [*MEMORIES, "experts"])
def test_the_estimate_for_a_cpu_is_within_a_tenth(memory):
    assert_close(load(scripted(memory), "-c", 16384, "-t", 1)["sizes"])


def test_the_estimate_holds_between_the_measured_contexts():
    settings = Settings(model=scripted("sliding"), parallel=64)
    for tokens in (49152, 131072):
        fixed = replace(settings, ctx_size=tokens)
        guess, real = (apply.shape_of(one, one).needed(tokens) for one in (settings, fixed))
        assert sum(guess.state_bytes) == pytest.approx(sum(real.state_bytes), rel=0.01)


@pytest.mark.parametrize(("gib", "is_counted"), [(4, True), (5, False)])
def test_a_table_that_is_read_lazily_is_not_counted(monkeypatch, gib, is_counted):
    sizes = measure.tensor_sizes(scripted()) | {"per_layer_token_embd.weight": gib * GIB}
    monkeypatch.setattr(measure, "tensor_sizes", lambda _: sizes)
    settings = Settings(model=scripted(), ctx_size=64)
    assert (apply.shape_of(settings, settings).pinned_bytes["CPU"] > GIB) == is_counted
    lines = [
        "add: tensor per_layer_token_embd.weight (size = 5120 MiB) lazy read enabled",
        "load_tensors: CPU_Mapped model buffer size = 6144.00 MiB",
    ]
    assert mapped_bytes(lines) == GIB


def test_a_fixture_is_fitted_to_the_ram_unless_that_is_off(monkeypatch):
    def context(free_mib, **settings):
        monkeypatch.setattr(machine, "free_bytes", lambda: (512 + free_mib) * MIB)
        return fitted(Settings(model=scripted("attention"), **settings)).ctx_size

    monkeypatch.setattr(machine, "free_swap_bytes", lambda: 0)
    assert context(8000) == 262144 and 65536 > context(300) > 4096
    assert context(1, fit=False) is None
    for tokens in (1_000_000, 2_000_000_000):
        with pytest.raises(StartupError, match=f"{tokens:,} tokens it needs") as error:
            context(300, ctx_size=tokens)
        advised = int(re.search(r"; -c (\d+) fits$", str(error.value))[1])
        assert context(300, ctx_size=advised) == context(300)


@pytest.mark.parametrize(
    ("free_gib", "checkpoint_mib", "expected"),
    [
        (16, 50, (8192, 2048)),
        (16, 800, (8192, 26624)),
        (64, 800, (32768, 8192)),
        (0, 0, (0, 2048)),
        (0, 150, (0, 32768)),
    ],
)
def test_the_caches_defaults_follow_the_ram_and_a_checkpoint(free_gib, checkpoint_mib, expected):
    def chosen(context_tokens=65536, **given):
        settings = Settings(model=scripted(), **given)
        settings = sized(settings, free_gib * GIB, checkpoint_mib * MIB, context_tokens)
        return settings.cache_ram_mib, settings.checkpoint_every

    assert chosen() == chosen(262144) == expected
    assert chosen(cache_ram_mib=0, checkpoint_every=5) == (0, 5)
