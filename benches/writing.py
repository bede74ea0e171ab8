"""How fast a model writes: a whole round that changes a file, prose, and misses.

Each lap has a text of its own, so that no server can draft from an earlier reply. No request has a
seed, as none from an agent does.
"""

import base64
import calendar
import colorsys
import heapq
import inspect
import time
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher

from benches.agent import Agent, results, text
from benches.client import Json, Reply, WorkloadError
from benches.results import Figures

ROUND = "A whole round: read a file, and write it with a small change"
REWRITE = "That round's writing"
READ = "That round's reading"
PROSE = "Prose, with nothing to copy"
FOUR_AGENTS = "Prose, four agents at once"
MISSES = "Thinking whose drafts mostly miss, on the fixture"

# Real code that every machine has, with a name in it and what that is to become. None has a
# docstring, which a small model leaves out.
_EDITS = [
    (base64._bytes_from_decode_data, "_bytes_from_decode_data", "to_bytes"),
    (colorsys.rgb_to_hsv, "minc", "least"),
    (heapq._siftdown, "parentpos", "above"),
    (base64._input_type_check, "msg", "message"),
    (colorsys.hsv_to_rgb, "hsv_to_rgb", "from_hsv"),
    (calendar._get_default_locale, "_get_default_locale", "time_locale"),
]
_SUBJECTS = "lighthouses bees glaciers trains bread volcanoes chess rivers owls paper tea bridges"
# The first is for the lone agent, and then there is one for each of the four.
_FORMS = (
    "a short story about",
    "an essay on the history of",
    "a letter about",
    "a poem on",
    "a speech on",
)
_PROSE_TOKENS = 32
_AGENTS = 4
_MISS_TOKENS = 95
# How alike a reply and the wanted file must be for the lap to count.
_LIKENESS = 0.7
_SYSTEM = text("system", "You are a coding agent.")
_PLAIN: Json = {
    "tools": None,
    "tool_choice": None,
    "seed": None,
    "temperature": 0,
    "max_tokens": 600,
    "chat_template_kwargs": {"enable_thinking": False},
}
_READ_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "read_file",
        "description": "Read a file.",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string"}},
            "required": ["path"],
        },
    },
}


def _check_copy(written: str, source: str) -> None:
    matcher = SequenceMatcher(None, source, written, autojunk=False)
    if sum(block.size for block in matcher.get_matching_blocks()) < _LIKENESS * len(source):
        raise WorkloadError(f"the model did not write the file: {written[:100]!r}")


def agent_round(agent: Agent, _rounds: int) -> Figures:
    """From the request that brings a tool's result to the last token of the changed file.

    The file comes back as text, since a small model garbles code inside a call's JSON.
    """
    function, old, new = _EDITS[agent.lap % len(_EDITS)]
    source, fields = inspect.getsource(function), _PLAIN | {"tools": [_READ_TOOL]}
    # Once the files come round again, Strata would otherwise have the whole round cached.
    fields |= {"cache_salt": str(agent.lap // len(_EDITS))}
    messages = [_SYSTEM, text("user", "Call read_file on a.py.")]
    turn = agent.send(messages, fields | {"parallel_tool_calls": False}).message()
    task = f"Rename `{old}` to `{new}`. Reply with the whole file in a code block, and no more."
    messages += [turn, *results(turn, source), text("user", task)]
    opener = agent.scene.counter.vocabulary.tokenize("<tool_call>")
    ban = {"logit_bias": {str(opener[0]): -100}} if len(opener) == 1 else {}
    reply = agent.send(messages, fields | ban)
    _check_copy(reply.text, source)
    # The first text can come some passes after the first token: a fence may be the start of a call.
    prefill_seconds = reply.prefill_seconds or reply.first_token_seconds
    speed = (reply.written_tokens - 1) / (reply.last_token_seconds - prefill_seconds)
    figures = {ROUND: reply.last_token_seconds, REWRITE: speed}
    if reply.read_tokens:
        figures[READ] = reply.read_tokens / prefill_seconds
    return figures


def _prose(agent: Agent, form: int) -> Reply:
    subjects = _SUBJECTS.split()
    subject = subjects[(agent.lap + 5 * form) % len(subjects)]
    task = f"Write {_FORMS[form]} {subject}."
    return agent.send([_SYSTEM, text("user", task)], _PLAIN | {"max_tokens": _PROSE_TOKENS})


def prose(agent: Agent, _rounds: int) -> Figures:
    return {PROSE: _prose(agent, 0).tokens_per_second}


def four_agents(agent: Agent, _rounds: int) -> Figures:
    with ThreadPoolExecutor(_AGENTS) as pool:
        start = time.perf_counter()
        replies = list(pool.map(lambda form: _prose(agent, form), range(1, 1 + _AGENTS)))
        seconds = time.perf_counter() - start
    return {FOUR_AGENTS: sum(reply.written_tokens for reply in replies) / seconds}


def misses(agent: Agent, _rounds: int) -> Figures:
    """At each step the fixture takes one of two words, so an earlier reply is a poor guide."""
    fields = {"seed": None, "temperature": 100, "top_k": 2, "max_tokens": _MISS_TOKENS}
    fields |= {"top_p": 1, "min_p": 0}
    return {MISSES: agent.send([text("user", agent.unique(8))], fields).tokens_per_second}
