"""Replay what real clients sent, with the recorded replies as the sampler's choices.

STRATA_TRACES names a folder of JSONL files, one request a line: `path`, `headers`, `body`, and the
`reply` that a mock server gave. With `pytest -s`, each request is printed with what it read.
"""

import json
import os
from pathlib import Path

import pytest

from tests.api.wire import PATHS, counting_reads, events_in, floor_of, parse
from tests.support.agent import SLACK_TOKENS, call_text
from tests.support.assets import scripted
from tests.support.server import serve
from tests.support.sweeps import full_only

FOLDER = os.environ.get("STRATA_TRACES")
TRACES = sorted(Path(FOLDER).glob("*.jsonl")) if FOLDER else []
# The others are only translated in `make test`: their replays take minutes together.
QUICK = ("claude-code-esc", "codex-gpt", "langchain", "pi", "pi-messages", "pydantic-ai-responses")

# Requests that do more than append, by file and line from 0. All others must read their floor.
EDITS = {
    "claude-code-edge": {
        2: "a broken call comes back wrapped",
        3: "a 20-digit integer comes back rounded",
        4: "a leading `cd` is taken off a command",
        10: "the compaction request goes back to an earlier result, and adds to it",
        11: "a summary replaces the early history",
    },
    "claude-code-tools": {
        1: "trailing spaces are taken off a file's lines",
        2: "trailing spaces are taken off a file's lines",
    },
    "opencode-edge": {
        3: "a broken call is renamed `invalid`",
        4: "a call of an unknown tool is renamed `invalid`",
        12: "a summary replaces the history",
    },
}


@pytest.fixture(scope="module")
def roomy():
    model = scripted("hybrid", width=128, vocabulary="starcoder")
    with serve(model, ctx_size=32768, flash_attn="on") as server:
        yield server


def shown_name(name, tools):
    """The model knows a namespace's function by both names."""
    spaces = [t["name"] for t in tools if name in (inner["name"] for inner in t.get("tools", ()))]
    return "__".join([*spaces, name])


def spelled(line):
    """The recorded reply as Qwen3.5 would write it."""
    recorded, calls = line["reply"], []
    thinking = line["body"].get("thinking", {"type": "disabled"})["type"]
    thinks = "/messages" not in line["path"] or thinking != "disabled"
    thought = f"{recorded.get('reasoning') or ''}</think>" if thinks else ""
    if "format" in line["body"].get("output_config", {}):
        # The mock ignored the schema of a title request, which Strata holds the reply to.
        return thought + json.dumps({"title": recorded["text"]})
    for call in recorded.get("tool_calls", []):
        try:
            arguments = json.loads(call["arguments"])
        except ValueError:
            # Tagged parameters cannot be broken JSON. The client's repair is an edit either way.
            arguments = json.loads(call["arguments"] + '"}')
        # A strict tool's grammar has the schema's order, which the mock did not keep to.
        for tool in (tool.get("function", tool) for tool in line["body"]["tools"]):
            if tool.get("strict") and tool["name"] == call["name"]:
                keys = tool["parameters"]["properties"]
                arguments = {key: arguments[key] for key in keys if key in arguments}
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        calls.append(call_text(shown_name(call["name"], line["body"]["tools"]), **texts))
    text = (recorded.get("text") or "") + "\n".join(calls) + recorded.get("text_after", "")
    return thought + (text or "Done.")


def found_in(value, key):
    """Every distinct non-empty value of this key, at any depth, in order."""
    found = []
    if isinstance(value, dict) and isinstance(value.get(key), str):
        found.append(value[key])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            found += found_in(item, key)
    return list(dict.fromkeys(filter(None, found)))


def id_pairs(recorded, events):
    """Each of the mock's opaque strings, with the one that Strata sent in its place."""
    ids = found_in(events, "id") + found_in(events, "call_id")
    calls = recorded.get("tool_calls", [])

    def ours(*prefixes):
        return [id for id in ids if id.startswith(prefixes)]

    yield from zip([call["id"] for call in calls], ours("call_", "toolu_"), strict=True)
    yield from zip([call.get("item_id") for call in calls], ours("fc_"), strict=False)
    for key, values in {
        "reasoning_id": ours("rs_"),
        "message_id": ours("msg_"),
        "signature": found_in(events, "signature"),
        "encrypted_content": found_in(events, "encrypted_content"),
    }.items():
        yield from zip([recorded.get(key)], values, strict=False)


class Replay:
    def __init__(self, server, salt):
        self.server, self.salt, self.ids, self.prompts = server, salt, {}, []

    def post(self, line):
        content = json.dumps(line["body"] | {"cache_salt": self.salt})
        for theirs, ours in self.ids.items():
            content = content.replace(json.dumps(theirs), json.dumps(ours))
        response = self.server.http.post(line["path"], content=content, headers=line["headers"])
        assert response.status_code == 200, response.text
        return response

    def generate(self, line):
        """The tokens read, the floor, and Strata's own report."""
        self.server.wait_idle()
        self.server.say(spelled(line))
        with counting_reads(self.server) as reads:
            response = self.post(line)
        streamed = line["body"].get("stream")
        events = list(events_in(response.text.split("\n"))) if streamed else [response.json()]
        self.ids |= {theirs: ours for theirs, ours in id_pairs(line["reply"], events) if theirs}
        return reads[0], self._floor(self.server.last.prompt_ids.tolist()), events[-1]["strata"]

    def _floor(self, ids):
        """A new conversation may not read tools and system text that an earlier one had."""
        (end,) = self.server.tokenize("<|im_end|>")
        head = ids[: ids.index(end)]
        known = any(prompt[: len(head)] == head for prompt in self.prompts)
        self.prompts.append(ids)
        return min(floor_of(self.server, ids), len(ids) - len(head) * known)


@pytest.mark.skipif(not FOLDER, reason="STRATA_TRACES is not set")
def test_no_request_is_refused():
    lines = [json.loads(line) for trace in TRACES for line in trace.read_text().splitlines()]
    assert lines
    for line in lines:
        protocol = next(name for name, path in PATHS.items() if line["path"].startswith(path))
        assert parse(protocol, line["body"]).prompt.messages


@pytest.mark.parametrize(
    "trace",
    [pytest.param(t, id=t.stem, marks=() if t.stem in QUICK else full_only) for t in TRACES],
)
def test_every_request_is_answered_and_appends_read_the_floor(roomy, trace):
    replay, beyond_floor = Replay(roomy, trace.stem), set()
    edits = EDITS.get(trace.stem, {})
    for number, line in enumerate(map(json.loads, trace.read_text().splitlines())):
        if "count_tokens" in line["path"]:
            assert replay.post(line).json()["input_tokens"] > 0
            continue
        read, floor, report = replay.generate(line)
        print(
            f"{trace.stem}[{number}] read {read}, floor {floor}",
            edits.get(number, ""),
            report["misses"],
        )
        assert read == report["prompt_tokens"] - report["cached_tokens"]
        if read > floor + SLACK_TOKENS:
            beyond_floor.add(number)
    assert beyond_floor == set(edits)
