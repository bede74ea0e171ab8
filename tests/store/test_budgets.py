"""One budget of disk and one of RAM for all models, spent on what was used last."""

from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import pytest

from strata.settings import MIB
from strata.store import Budgets, Layout, StateStore
from tests.store.fakes import SCOPE, FakeEngine, files_in, settings_in
from tests.store.test_disk import bytes_in, converse, rest

pytestmark = pytest.mark.parametrize("layout", Layout)


def is_held(engine, chat):
    return engine.restore(chat.tokens) == len(chat.tokens)


def test_a_models_stale_state_goes_before_anothers_recent_state(start, tmp_path, layout):
    def run(model, seeds, rounds=5, **settings):
        engine = start(layout, model, **settings)
        chats = [converse(engine, seed, rounds) for seed in seeds]
        engine.store.close()
        return chats

    stale = run(b"large", range(1, 12))
    [recent] = run(b"small", [20], 30)
    budget = {"cache_disk_mib": bytes_in(tmp_path) // MIB}
    newest = run(b"large", range(30, 34), **budget)

    assert bytes_in(tmp_path) <= budget["cache_disk_mib"] * MIB
    small = start(layout, b"small", **budget)
    assert is_held(small, recent)
    small.store.close()
    large = start(layout, b"large", **budget)
    assert all(is_held(large, chat) for chat in newest)
    assert not is_held(large, stale[0])


def test_an_unloaded_model_loses_its_oldest_conversation_first(start, tmp_path, layout):
    engine = start(layout, b"unloaded")
    long = converse(engine, 1, 5)
    rest(engine)
    others = [converse(engine, seed, 5) for seed in range(2, 14)]
    rest(engine)
    long.tool_round(engine)
    engine.store.close()

    start(layout, b"loaded", cache_disk_mib=1).store.close()
    assert bytes_in(tmp_path) <= MIB
    engine = start(layout, b"unloaded")
    assert is_held(engine, long)
    assert not all(is_held(engine, chat) for chat in others)


class Neighbours:
    """Models that are loaded together."""

    def __init__(self, folder, layout, opened, disk_mib, ram_mib):
        self._folder, self._layout, self._opened, self._disk_mib = folder, layout, opened, disk_mib
        self.budgets = Budgets(folder / "cache", disk_mib, ram_mib)
        opened.append(self.budgets)

    def load(self, name, fingerprint=None, offer_bytes=0, **more):
        settings = settings_in(self._folder, alias=name, cache_disk_mib=self._disk_mib, **more)
        key = fingerprint or name.encode()
        store = StateStore(self._layout, key, settings, self.budgets, offer_bytes)
        self._opened.insert(0, store)
        return FakeEngine(store, self._layout, checks_budgets=False)


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_loaded_model_gives_way_to_one_in_use(tmp_path, opened, layout, tier):
    sizes = {"ram": (0, 2), "disk": (2, 64)}[tier]
    models = Neighbours(tmp_path, layout, opened, *sizes)
    idle, busy = models.load("idle"), models.load("busy")
    old = [converse(idle, seed, 5) for seed in range(1, 25)]
    rest(idle)
    with ThreadPoolExecutor() as pool:
        due = pool.submit(models.budgets.wait_until_due, "idle")
        new = [converse(busy, seed, 0) for seed in range(30, 34)]
        rest(busy)
        assert due.result()
    written = bytes_in(tmp_path)
    idle.store.give_way()

    assert MIB < getattr(models.budgets.usage(), f"{tier}_bytes") <= 2 * MIB
    assert bytes_in(tmp_path) <= 2 * MIB < written or tier == "ram"
    assert all(is_held(busy, chat) for chat in new)
    assert is_held(idle, old[-1])


def test_without_a_budget_of_ram_the_lowest_offer_holds(tmp_path, opened, layout):
    models = Neighbours(tmp_path, layout, opened, 0, None)
    models.load("first", offer_bytes=8 * MIB)
    second = models.load("second", offer_bytes=3 * MIB)
    assert models.budgets.usage().ram_budget_bytes == 3 * MIB
    second.store.close()
    assert models.budgets.usage().ram_budget_bytes == 8 * MIB


def test_for_a_new_model_the_oldest_state_goes_to_the_disk(tmp_path, opened, layout):
    models = Neighbours(tmp_path, layout, opened, 64, None)
    engines = {name: models.load(name, offer_bytes=64 * MIB) for name in ("old", "new")}
    chats = {name: [converse(engines[name], n, 5) for n in range(1, 12)] for name in engines}

    def give_way(name):
        while models.budgets.wait_until_due(name):
            engines[name].store.give_way()

    for name in engines:
        Thread(target=give_way, args=(name,), daemon=True).start()
    assert models.budgets.spare_ram_bytes() > 2 * MIB
    models.budgets.shrink_ram(MIB)
    usage = models.budgets.usage()
    assert MIB / 2 < usage.ram_bytes <= MIB and usage.ram_budget_bytes == 64 * MIB
    assert all(is_held(engines[name], chat) for name in engines for chat in chats[name])


def test_a_budget_of_ram_that_was_given_is_not_spare(tmp_path, opened, layout):
    models = Neighbours(tmp_path, layout, opened, 0, 64)
    converse(models.load("one"), 1, 1)
    assert models.budgets.usage().ram_bytes > models.budgets.spare_ram_bytes() == 0


def test_two_presets_of_one_file_both_keep_their_state(tmp_path, opened, layout):
    models = Neighbours(tmp_path, layout, opened, 64, 64)
    twins = {"thinks": "", "answers": "answers"}
    engines = {name: models.load(name, b"same", twin_name=twins[name]) for name in twins}
    chats = {name: converse(engines[name], seed, 3) for seed, name in enumerate(engines, 1)}
    for engine in engines.values():
        engine.store.close()
    for name in reversed(engines):
        assert is_held(models.load(name, b"same", twin_name=twins[name]), chats[name])


def test_a_whole_scope_can_be_dropped(start, tmp_path, layout):
    engine = start(layout)
    chat = converse(engine, 1, 3)
    rest(engine)
    engine.store.drop(engine.store.unwanted(SCOPE, lambda tokens: False))
    assert (engine.restore(chat.tokens), files_in(tmp_path)) == (0, [])


def test_a_purge_leaves_the_file_that_a_loaded_model_is_writing(tmp_path, opened, layout):
    models = Neighbours(tmp_path, layout, opened, 64, 64)
    deleting, writing = models.load("deleting"), models.load("writing")
    converse(writing, 1, 0)
    rest(writing)
    (partial := files_in(tmp_path)[0].with_name(f"{'0' * 32}.partial")).write_bytes(b"STRATA")
    deleting.store.purge(SCOPE, lambda tokens: True)
    assert partial.exists()
    writing.store.close()
    deleting.store.purge(SCOPE, lambda tokens: True)
    assert not partial.exists()
