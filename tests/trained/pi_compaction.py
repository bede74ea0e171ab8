"""Real pi compacts a dictated tool loop, and SmolLM3 writes only the summary."""

import json
from pathlib import Path

from strata.errors import InvalidRequestError
from tests.clients.agents import finish
from tests.clients.compaction import log_requests
from tests.trained.pi_session import sample_greedily
from tests.trained.smollm3 import serve_without_flags

TASK = "Raise the timeout in conf/server.ini to 90, note that in CHANGES.md, and check build.log."
FILES = {
    "conf/server.ini": "[server]\ntimeout = 30\n",
    # pi counts characters, so this takes it past its reserve, and is quick to prefill.
    "build.log": "The build passed.\n" + f"{'=' * 159}\n" * 80,
}
CALLS = (
    ("read", {"path": "conf/server.ini"}),
    ("write", {"path": "conf/server.ini", "content": "[server]\ntimeout = 90\n"}),
    ("write", {"path": "CHANGES.md", "content": "The timeout is now 90.\n"}),
    ("read", {"path": "build.log"}),
)
COMPACT_AT_TOKENS = 3500


def hermes_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def summaries(agent):
    """The request for one through the extension; then pi's own, since that one is refused."""
    calls, found = [], []

    async def choose(request):
        if request.tool_choice.mode == "none" and found:
            raise InvalidRequestError("refused by the test")
        if request.tool_choice.mode == "none" or not request.prompt.tools:
            return "summary", None
        return "turn", hermes_call(*calls.pop(0)) if calls else "Done."

    with serve_without_flags(Path(agent.home, "cache")) as server:
        reserve = server.service.context_tokens - COMPACT_AT_TOKENS
        sizes = {"strata/local-model": {"reserveTokens": reserve, "keepRecentTokens": 100}}
        agent.write(
            ".pi/agent/settings.json", json.dumps({"compaction": {"modelOverrides": sizes}})
        )
        sample_greedily(server)
        requests = log_requests(server, choose)
        for _ in range(2):
            for path, text in FILES.items():
                agent.write(f"project/{path}", text)
            calls += CALLS
            finish(agent.start(server.url, "--thinking", "off", TASK))
            found.append(next(entry for entry in requests if entry["kind"] == "summary"))
            requests.clear()
    return found
