"""Each family's own template, through a tool loop and into a second user turn.

All are tried without a model. A few, or in the long sweep all, are also served by one.
"""

import json
import re
from dataclasses import replace

import pytest

from tests.dialects.families import FAMILIES, family
from tests.support.agent import SLACK_TOKENS, Agent, filler, forgetful, with_arguments
from tests.support.protocols import Call, Result, Turn, system, user
from tests.support.sweeps import sweep
from tests.template.dry import DryAgent, DryServer
from tests.template.rig import Reference, serve_template

START = [system(f"Be brief. {filler(30)}"), user("Write the notes.")]
ROUNDS = 3
SERVED = sweep(["openai-gpt-oss-120b"], FAMILIES)
# What turns Strata's prompt into the template's own rendering. docs/models.md gives the reasons.
DIFFERENCES = {
    "deepseek-ai-DeepSeek-V3.1": {
        r"\n\n# Tools\n.*?<｜tool▁calls▁end｜>": "",
        r"(?<=<｜Assistant｜><think>)Thought \d[^<]*": "",
        r"<think>Thought \d[^<]*</think>": "",
    },
    "NVIDIA-Nemotron-Nano-v2": {
        r"<think>\nThought \d.*?</think>\n": "",
        "</TOOLCALL><SPECIAL_12>": "</TOOLCALL>\n<SPECIAL_12>",
    },
}
# Its template loses the system text after a call, so that is made part of the first user message.
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"


class Loop:
    """`sent` is the client's copy. `seen` is the conversation as the model wrote it."""

    def __init__(self, server, name, replay=lambda turn: turn):
        self.agent = DryAgent(server) if isinstance(server, DryServer) else Agent(server)
        self.reference, self.name = Reference(server, name), name
        self.thinking, self.replay = family(name).dialect.thinking, replay
        # It thinks only when given an effort.
        self.thinking = None if name == "tencent-Hy3" else self.thinking
        self.sent, self.answers = [*START], []
        self.seen = [user(f"{START[0].text}\n\n{START[1].text}")] if name == NEMO else [*START]

    def add(self, *messages):
        self.sent += messages
        self.seen += messages

    def ask(self, turn):
        turn = turn if self.thinking else replace(turn, reasoning=None)
        answer = self.agent.ask(self.sent, say=self.spelled(turn))
        assert (answer.turn.reasoning or "").strip() == (turn.reasoning or "")
        assert (answer.turn.text or "").strip() == (turn.text or "")
        assert [json.loads(call.arguments) for call in answer.turn.calls] == [
            json.loads(call.arguments) for call in turn.calls
        ]
        self.answers.append((answer, self.reference.render(self.seen)))
        self.sent.append(self.replay(answer.turn))
        self.seen.append(turn)
        return answer

    def round(self, number):
        # An id that Mistral takes, or the one that Kimi expects.
        id = "functions.write_file:0" if "Kimi" in self.name else f"call0000{number}"
        call = Call(id, "write_file", json.dumps({"content": filler(40), "path": f"file{number}"}))
        answer = self.ask(Turn(calls=(call,), reasoning=f"Thought {number}. {filler(20)}"))
        self.sent.append(Result(answer.turn.calls[0].id, f"result {number}"))
        self.seen.append(Result(id, f"result {number}"))
        return answer

    def answer(self):
        return self.ask(Turn("All done.", reasoning="Nothing is left."))

    def spelled(self, turn):
        """The turn as the template has it, with its reasoning even if the template drops that."""
        prompt = self.reference.render(self.seen)
        whole = self.reference.render([*self.seen, turn], generation_prompt=False)
        if whole.startswith(prompt) and (turn.reasoning or "") in whole[len(prompt) :]:
            return self.reference.through_end(whole[len(prompt) :])
        if turn.calls:
            rest = whole[whole.rindex(family(self.name).dialect.calls.opener) :]
        else:
            rest = whole[whole.rindex(turn.text) :]
        if thinking := self.thinking:
            opening = "" if prompt.rstrip().endswith(thinking.open) else thinking.open
            rest = opening + turn.reasoning + thinking.closing + rest
        return self.reference.through_end(rest)

    def assert_floor(self, after_words):
        answer, expected = self.answers[-1]
        tail = self.reference.after_end(expected, after_words)
        assert answer.read_tokens <= len(self.agent.server.tokenize(tail)) + SLACK_TOKENS
        assert answer.prompt.endswith(tail)
        assert answer.misses == []


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def server(name):
    return DryServer(name)


def test_a_loop_without_its_reasoning_only_appends(server, name):
    assert_a_loop_reads_the_floor(server, name)


@pytest.mark.parametrize("served", SERVED)
def test_a_served_loop_without_its_reasoning_reads_the_floor(served):
    with serve_template(served) as server:
        assert_a_loop_reads_the_floor(server, served)


def assert_a_loop_reads_the_floor(server, name):
    loop = Loop(server, name, forgetful)
    previous = loop.round(0)
    for number in range(1, ROUNDS + 1):
        answer = loop.round(number) if number < ROUNDS else loop.answer()
        loop.assert_floor(f"file{number - 1}")
        sampled = previous.prompt_ids + previous.reply_ids[:-1]
        assert answer.prompt_ids[: len(sampled)] == sampled
        previous = answer
    loop.add(user("Now the tests."))
    following = loop.round(ROUNDS)
    assert (
        following.read_tokens
        <= len(following.prompt_ids)
        - loop.agent.position(following, "Now the tests.")
        + SLACK_TOKENS
    )


def test_the_prompt_is_the_templates_own(server, name):
    loop = Loop(server, name)
    for number in range(ROUNDS):
        loop.round(number)
    loop.answer()
    loop.add(user("Now the tests."))
    loop.round(ROUNDS)
    loop.answer()
    for answer, expected in loop.answers:
        prompt = answer.prompt
        for pattern, replacement in DIFFERENCES.get(name, {}).items():
            prompt = re.sub(pattern, replacement, prompt, flags=re.S)
        assert prompt == expected


@pytest.mark.parametrize("after", ["result", "answer"])
def test_a_late_system_message_stays_in_place(server, name, after):
    loop = Loop(server, name, forgetful)
    loop.round(0)
    if after == "answer":
        loop.answer()
    late = [system("Mind the tests."), *[user("Go on.")] * (after == "answer")]
    answer = loop.agent.ask([*loop.sent, *late], max_tokens=1)
    assert answer.prompt.index("Mind the tests.") > answer.prompt.index("result 0")
    if after == "result":
        assert answer.misses == []


def test_a_prefill_keeps_its_reasoning(server, name):
    thinking, agent = Loop(server, name).thinking, DryAgent(server)
    given = {"prefill_reasoning": "My own plan"}
    answer = agent.ask(START, say=" four.", prefill="It is", **given)
    assert (answer.turn.text, answer.turn.reasoning) == (" four.", None)
    if not thinking:
        assert answer.prompt.endswith("It is")
        return
    lead = thinking.closing + server.format.dialect.text_header
    opened = rf"{re.escape(thinking.open.strip())}\s*My own plan"
    assert re.search(rf"{opened}{re.escape(lead)}It is\Z", answer.prompt)
    answer = agent.ask(START, say=f" is good.{lead}Four.", **given)
    assert re.search(rf"{opened}\Z", answer.prompt)
    assert (answer.turn.text, answer.turn.reasoning) == ("Four.", " is good.")
    whole = Turn("Four.", reasoning="My own plan is good.")
    assert agent.ask([*START, whole, user("Sure?")]).body["strata"]["match"] == "history"


def test_an_edited_call_reaches_the_model(server, name):
    loop = Loop(server, name, lambda turn: with_arguments(forgetful(turn), path="elsewhere"))
    first = loop.round(0)
    answer = loop.agent.ask(loop.sent, max_tokens=1)
    assert "elsewhere" in answer.prompt
    assert "file0" not in answer.prompt
    assert START[0].text in answer.prompt
    # This template has no way to write a call after reasoning, so the turn is rendered anew.
    if name != "NVIDIA-Nemotron-Nano-v2":
        assert answer.cached_tokens >= len(first.prompt_ids) - SLACK_TOKENS
