"""What a user deleted, or sent as a one-off, is in no file of the cache folder."""

import asyncio
from contextlib import contextmanager

import numpy as np
import pytest

from strata.engine import Engine
from strata.errors import EngineError, OverloadedError
from strata.request import Scope
from tests.support.agent import (
    SLACK_TOKENS,
    TOOLS,
    Agent,
    call_text,
    filler,
    forgetful,
    narrow,
    results,
    thought,
)
from tests.support.protocols import RESPONSES, system, user
from tests.support.server import serve

START = [system(filler(100)), user("Write the notes.")]
SECRET = " zq7 vexing jumbo 4815 xk"
SECRET_TOOL = {"name": "vault", "description": f"Opens{SECRET}", "parameters": {"type": "object"}}
SECRET_ANSWER = thought(f"It says{SECRET}", f"It is{SECRET}")


class Folder:
    def __init__(self, path, memory):
        self.path, self._model = path, narrow(memory)

    @contextmanager
    def served(self, protocol=RESPONSES, spec_type="auto", **settings):
        """A shutdown writes all state that is worth a file."""
        with serve(
            self._model, cache_dir=self.path, cache_disk_mib=256, spec_type=spec_type, **settings
        ) as server:
            self._secret_ids = np.array(server.tokenize(SECRET), "<i4").tobytes()
            yield Agent(server, protocol, salt="own")

    def holding_the_secret(self):
        """The kinds of file that have its text or its token ids."""
        files = (path for path in self.path.rglob("*") if path.is_file())
        needles = SECRET.encode(), self._secret_ids
        found = (path for path in files if any(needle in path.read_bytes() for needle in needles))
        return {"state" if path.suffix == ".state" else "records" for path in found}


@pytest.fixture
def folder(tmp_path, memory):
    return Folder(tmp_path, memory)


@pytest.fixture
def hybrids_folder(tmp_path):
    return Folder(tmp_path, "hybrid")


def delete(agent, answer):
    assert agent.server.http.delete(f"/v1/responses/{answer.body['id']}").status_code == 200


@pytest.mark.parametrize("is_on_disk", [False, True], ids=["in RAM", "on disk"])
def test_a_deleted_response_leaves_every_file_and_its_neighbours_stay_warm(folder, is_on_disk):
    def converse(agent):
        """One call with two results. The secret's branch is also read ahead, without reasoning."""
        messages, call = agent.loop(START, 1)
        secret = agent.ask(
            [*messages[:-1], *results(call.turn, f"Key:{SECRET}")], say=SECRET_ANSWER
        )
        assert secret.read_ahead_tokens > 0
        plain = agent.ask(messages, say=thought("Nothing.", "Done."))
        return secret, [*messages, forgetful(plain.turn), user("More.")], agent.loop(messages, 1)[0]

    if is_on_disk:
        with folder.served() as agent:
            secret, answered, looping = converse(agent)
        assert folder.holding_the_secret() == {"state", "records"}
    with folder.served() as agent:
        if not is_on_disk:
            secret, answered, looping = converse(agent)
        assert "records" in folder.holding_the_secret()
        delete(agent, secret)
        assert not folder.holding_the_secret()
        agent.ask(looping).assert_floor()
    assert not folder.holding_the_secret()
    with folder.served() as agent:
        agent.ask(answered, max_tokens=1).assert_floor()
        fresh = agent.ask([START[0], user("A new chat.")], max_tokens=1)
        assert fresh.cached_tokens >= agent.position(fresh, "A new chat.") - SLACK_TOKENS


def test_a_deleted_turn_stays_for_a_later_one_and_goes_with_it(hybrids_folder):
    folder, start, tools = hybrids_folder, [START[0], user(f"Key:{SECRET}")], [SECRET_TOOL, *TOOLS]
    with folder.served() as agent:
        first = agent.ask(start, tools, say=thought(f"It says{SECRET}", call_text(path="a")))
        messages = [*start, forgetful(first.turn), *results(first.turn)]
        second = agent.ask(messages, tools)
        delete(agent, first)
        third = agent.ask([*messages, second.turn, *results(second.turn)], tools)
        third.assert_floor()
        delete(agent, second)
    assert folder.holding_the_secret() == {"state", "records"}
    with folder.served() as agent:
        delete(agent, third)
        assert not folder.holding_the_secret()
        assert (
            agent.ask(start, tools, max_tokens=1, extra={"strata_checkpoint": False}).cached_tokens
            == 0
        )
    assert not folder.holding_the_secret()


def test_a_deletion_that_was_cut_short_is_finished_at_the_next_start(hybrids_folder, monkeypatch):
    def fail(*_):
        raise EngineError("a file could not be removed")

    with hybrids_folder.served() as agent, monkeypatch.context() as patched:
        answer = agent.ask([user(f"Key:{SECRET}")], extra={"store": False})
        patched.setattr(Engine, "forget", fail)
        turn_id = answer.body["id"].removeprefix("resp_")
        with pytest.raises(EngineError):
            asyncio.run(agent.server.service.forget(Scope(salt=agent.salt), [turn_id]))
    assert hybrids_folder.holding_the_secret() == {"state", "records"}
    with hybrids_folder.served():
        assert not hybrids_folder.holding_the_secret()


def test_of_another_models_state_a_deletion_leaves_what_other_turns_need(hybrids_folder):
    folder, secret = hybrids_folder, [START[0], user(f"Key:{SECRET}")]
    with folder.served(twin_name="other") as agent:
        looping, _ = agent.loop(START, 2)
        answer = agent.ask(secret)
        # A raw prompt has no record.
        raw = {"prompt": f"Key:{SECRET} {filler(100)}", "max_tokens": 1, "cache_salt": agent.salt}
        agent.server.http.post("/v1/completions", json=raw).raise_for_status()
    assert folder.holding_the_secret() == {"state", "records"}
    with folder.served() as agent:
        delete(agent, answer)
        assert not folder.holding_the_secret()
    with folder.served(twin_name="other") as agent:
        agent.ask(looping).assert_floor()


def test_a_deleted_response_that_only_prewarmed_leaves_no_state(hybrids_folder):
    prewarm = {"input": f"Key:{SECRET} {filler(100)}", "prompt_cache_options": {"prewarm": True}}
    with hybrids_folder.served() as agent:
        looping, _ = agent.loop(START, 1)
        reply = agent.server.http.post("/v1/responses", json=prewarm | {"cache_salt": agent.salt})
        agent.server.http.delete(f"/v1/responses/{reply.json()['id']}").raise_for_status()
        agent.ask(looping).assert_floor()
    assert not hybrids_folder.holding_the_secret()


def test_a_one_off_is_written_nowhere(folder, protocol):
    one_off = {"say": SECRET_ANSWER, "extra": {"strata_checkpoint": False}}
    # What a hybrid's last draft takes back of a one-off is never evaluated again, nor counted.
    with folder.served(protocol, spec_type="none") as agent:
        messages, call = agent.loop(START, 1)
        agent.ask([*messages[:-1], *results(call.turn, f"Key:{SECRET}")], **one_off).assert_floor()
        agent.ask([system(f"Key:{SECRET}"), START[1]], [SECRET_TOOL], **one_off)
        assert not folder.holding_the_secret()
        following = agent.ask(messages)
        following.assert_floor()
    assert not folder.holding_the_secret()


def test_a_model_that_is_stopping_refuses_a_deletion_elsewhere_without_a_fault(hybrids_folder):
    """Any other error would end its process while that is still saving its state."""
    with hybrids_folder.served() as agent:
        eraser = agent.server.service.eraser
    with pytest.raises(OverloadedError):
        eraser.erase_unrecorded(Scope("").key, "turn")
