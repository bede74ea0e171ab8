"""A real agent works until it has compacted. `agents.isolated` runs this."""

import asyncio
import json

from msgspec.structs import replace

from strata.errors import ContextOverflowError, InvalidRequestError
from strata.events import Finished
from tests.clients.agents import ALIAS, finish
from tests.clients.session import PROMPT, serving
from tests.support.agent import call_text, filler, thought

MOST_ROUNDS = 80
# The median of a round in published traces of agents.
RESULT_TOKENS = 870
# Claude Code's is the only request for a summary that allows calls.
CLAUDE_ASKS = "create a detailed summary"


def summary_text(number):
    return f"The work stands at stage {number}."


def said_by_client(request):
    messages = request.prompt.messages
    return {(m.role, m.call_id, m.text) for m in messages if m.role != "assistant"}


def log_requests(server, choose):
    """Lists the requests. `await choose(request)` gives each one's kind, and a reply or None."""
    requests, seen, start, one_at_a_time = [], set(), server.service.start, asyncio.Lock()

    async def logged_start(request, *arguments):
        async with one_at_a_time:
            kind, text = await choose(request)
            if text is not None:
                server.say(text if request.prompt.thinking is False else thought("So.", text))
            decoded = server.decoded_tokens
            request = replace(request, max_tokens=20) if kind == "failure" else request
            reply = await start(request, *arguments)
        new = said_by_client(request) - seen
        seen.update(new)
        entry = {"kind": kind, "new": sum(len(server.tokenize(text)) for *_, text in new)}
        entry["texts"] = [message.text for message in request.prompt.messages]
        requests.append(entry)
        next_events = reply.next_events

        async def logged_events(timeout_seconds):
            events = await next_events(timeout_seconds)
            if events and isinstance(finished := events[-1], Finished):
                # A reply's last token is sampled and never evaluated.
                entry["read"] = server.decoded_tokens - decoded - len(finished.reply_ids) + 1
                entry["prompt"] = len(finished.prompt_ids)
                entry["reply"] = server.text_of(finished.reply_ids)
            return events

        reply.next_events = logged_events
        return reply

    server.service.start = logged_start
    return requests


class Script:
    """Calls the shell until enough summaries have been gone on from, and then answers."""

    def __init__(self, server, shell, summaries=1, answer_at=None, fault=None):
        """From `answer_at` tokens on, a long answer comes."""
        self._server, self._shell = server, shell
        self._wanted, self._answer_at, self._fault = summaries, answer_at, fault
        self._rounds = self._summaries = 0

    async def __call__(self, request):
        prompt, service = request.prompt, self._server.service
        if (tokens := await service.count_tokens(request)) >= service.context_tokens:
            raise ContextOverflowError(tokens, service.context_tokens)
        if not prompt.tools and self._rounds < 2:
            return "title", "A look around"
        asks = any(CLAUDE_ASKS in message.text for message in prompt.messages[-2:])
        if asks or not prompt.tools or request.tool_choice.mode == "none":
            return self._summarise(is_extensions=bool(prompt.tools))
        if self._summaries >= self._wanted or self._rounds >= MOST_ROUNDS:
            return "answer", "Done."
        if self._answer_at and tokens >= self._answer_at:
            return "answer", filler(1200)
        self._rounds += 1
        tool, parameter = self._shell
        return "call", call_text(tool, **{parameter: f"echo round {self._rounds}; cat notes.txt"})

    def _summarise(self, is_extensions):
        if is_extensions and self._fault == "refusal":
            raise InvalidRequestError("refused by the test")
        if is_extensions and self._fault == "cut":
            return "failure", filler(40)
        self._summaries += 1
        # Claude Code asks again if these tags are missing.
        return "summary", f"<summary>{summary_text(self._summaries)}</summary>"


def work(agent, model, context, shell, options):
    """Beside those of `Script`, the options are `extension`, `result_tokens` and `words`."""
    agent.write("project/notes.txt", filler(options.pop("result_tokens", RESULT_TOKENS)))
    extension, words = options.pop("extension", True), [*options.pop("words", ()), PROMPT]
    with serving(model, ctx_size=context) as server:
        requests = log_requests(server, Script(server, shell, **options))
        if extension:
            finish(agent.start(server.url, *words))
        else:
            finish(agent.start_by_hand(server.url, *words, extension=False))
    return requests


def resume_pi(agent, model, shell):
    """A new process, which has sent nothing, finds its session past the reserve."""
    agent.write("project/notes.txt", filler(RESULT_TOKENS))
    with serving(model, ctx_size=32768) as server:
        requests = log_requests(server, Script(server, shell, answer_at=5000))
        finish(agent.start(server.url, PROMPT))
        sizes = {f"strata/{ALIAS}": {"reserveTokens": 28000, "keepRecentTokens": 100}}
        agent.write(
            ".pi/agent/settings.json", json.dumps({"compaction": {"modelOverrides": sizes}})
        )
        finish(agent.start(server.url, "--continue", "Go on."))
    return requests


def overflow_opencode(agent, model, shell, context, result_tokens):
    agent.write("project/notes.txt", filler(result_tokens))
    with serving(model, ctx_size=context) as server:
        requests = log_requests(server, Script(server, shell))
        # Its status is that of the overflow, although it goes on.
        output = agent.start(server.url, PROMPT).communicate(timeout=1800)[0]
    assert "maximum context length" in output and "Done." in output, output
    return requests
