"""Slips that people have reported, through the template that they were reported on."""

import json
import random
from pathlib import Path

import pytest

from strata.request import Conversation, Message, Tool
from strata.template.format import ChatFormat, Frame
from strata.template.probing import DAY
from tests.api.wire import counting_reads, post, stream
from tests.support.agent import SLACK_TOKENS
from tests.support.assets import edited_template
from tests.support.replies import ByteVocabulary, Speaker
from tests.support.sweeps import sweep
from tests.template.rig import serve_template

LINES = (Path(__file__).parent / "slips.jsonl").read_text().splitlines()
CASES = [*map(json.loads, LINES)]
# A repaired call, a call with text before it, and a reply that only looks like a call.
SERVED = ("middle value not closed", "no opener", "no slip: a call quoted in a code fence")


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["case"])


def result(content, calls):
    return {"content": content or None, "calls": [[name, json.loads(a)] for name, a in calls]}


def streamed(chunks):
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    calls = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        calls.setdefault(call["index"], [call["function"].get("name"), ""])
        calls[call["index"]][1] += call["function"]["arguments"]
    return result("".join(delta.get("content") or "" for delta in deltas), calls.values())


@each(CASES)
def test_the_result_is_the_same_wherever_the_tokens_fall(case):
    source = edited_template(case["template"], case.get("template_edit", ())).read_text()
    chat, request = ChatFormat(ByteVocabulary(), source, None), case["request"]
    tools = [Tool(**tool["function"]) for tool in request["tools"]]
    style = chat.style(Conversation((), template_options=request.get("chat_template_kwargs", {})))
    frame = Frame(tools, style, DAY)
    opening = chat.opening(chat.whole([Message("user", "Go on.")], frame), frame)
    speaker, rng = Speaker(chat.dialect, marker_tokens=False, opening=opening), random.Random(0)
    for _ in range(sweep(5, 20)):
        outcome = speaker.say(speaker.cut(case["model_text"].encode(), rng), tools)
        calls = [(call.name, call.arguments) for call in outcome.sampled.calls]
        assert result(outcome.text, calls) == case["expected"]


@each(sweep([case for case in CASES if case["case"] in SERVED], CASES))
def test_it_is_served_and_the_next_round_reads_the_floor(case):
    request = case["request"] | {"return_token_ids": True}
    with serve_template(case["template"], case.get("template_edit", ())) as server:
        server.say(case["model_text"])
        assert streamed(stream(server, "chat", request)) == case["expected"]
        server.say(case["model_text"])
        [choice] = (first := post(server, "chat", request))["choices"]
        message, calls = choice["message"], choice["message"].get("tool_calls", [])
        written = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        assert result(message["content"], written) == case["expected"]
        if case["case"].startswith("no slip"):
            assert not {"repairs", "broken_calls"} & first["strata"].keys()
        if not calls:
            return
        answers = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
        request |= {"messages": [*request["messages"], message, *answers], "max_tokens": 1}
        server.wait_idle()
        with counting_reads(server) as reads:
            ids = post(server, "chat", request)["prompt_token_ids"]
        sampled = first["prompt_token_ids"] + choice["token_ids"][:-1]
        assert ids[: len(sampled)] == sampled
        assert reads[0] <= len(ids) - len(sampled) + SLACK_TOKENS
