"""What one real agent and one server go through. `agents.isolated` runs these."""

import os
import re
import time
from pathlib import Path
from threading import Thread

from msgspec.structs import replace

from strata.api.server import Server
from strata.errors import OverloadedError
from strata.events import Finished
from strata.system.listener import bind
from tests.api.wire import floor_of
from tests.clients.agents import ALIAS, API_KEY, finish
from tests.support.assets import ROOT
from tests.support.process import launch, wait_for
from tests.support.server import serve

IDLE_TIMEOUT_MS = 6000
SLOW_BATCH_SECONDS = 1.0
# Longer than pi and Codex go on retrying by default.
OUTAGE_SECONDS = 15
MID_CALL = "in the middle of a call"
PROMPT = "Look around."

IMPATIENT_ARGUMENTS = {
    "claude": [],
    "codex": ["-c", f"model_providers.strata.stream_idle_timeout_ms={IDLE_TIMEOUT_MS}"],
}
# Claude Code gives up this soon only under its watchdog on bytes.
IMPATIENT_VARIABLES = {
    "CLAUDE_ENABLE_STREAM_WATCHDOG": "1",
    "CLAUDE_ENABLE_BYTE_WATCHDOG": "1",
    "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": str(IDLE_TIMEOUT_MS),
    "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(IDLE_TIMEOUT_MS),
}


def without_calls(request, call_marker):
    return replace(request, sampling=replace(request.sampling, logit_bias={call_marker: -1000.0}))


def watch(server, tool_rounds):
    """Have the model answer after some rounds, and list the requests that are served."""
    requests, start = [], server.service.start
    (call_marker,) = server.tokenize("<tool_call>")

    async def watched_start(request, *more):
        results = [message.text for message in request.prompt.messages if message.role == "tool"]
        entry = {"results": results, "has_tools": bool(request.prompt.tools)}
        if len(results) >= tool_rounds or not request.prompt.tools:
            request = without_calls(request, call_marker)
        reply = await start(request, *more)
        next_events = reply.next_events
        requests.append(entry)

        async def watched_events(timeout_seconds):
            events = await next_events(timeout_seconds)
            if events and isinstance(finished := events[-1], Finished):
                entry["read"] = finished.report.prompt_tokens - finished.report.cached_tokens
                entry["cells"] = int((finished.prompt_ids < 0).sum())
                entry["prompt"] = finished.report.prompt_tokens
                entry["floor"] = floor_of(server, finished.prompt_ids.tolist())
                entry["first_token_seconds"] = finished.timings.first_token_seconds
            return events

        reply.next_events = watched_events
        return reply

    server.service.start = watched_start
    return requests


def serving(model, **settings):
    """At the default context, unless another is given."""
    usual = {"alias": ALIAS, "api_keys": (API_KEY,), "ctx_size": None, "flash_attn": "on"}
    return serve(Path(model), **usual | settings)


def tool_loop(agent, model, tool_rounds, projector=None):
    with serving(model, mmproj=projector and Path(projector)) as server:
        requests = watch(server, tool_rounds)
        finish(agent.start(server.url, PROMPT))
    return requests


def slow_prefill(agent, model):
    with serving(model, heartbeat_seconds=1.0) as server:
        requests = watch(server, 0)
        server.slow_decode(SLOW_BATCH_SECONDS)
        words = *IMPATIENT_ARGUMENTS[agent.name], PROMPT
        finish(agent.start(server.url, *words, variables=IMPATIENT_VARIABLES))
    return requests


def in_workers(module, folder):
    """Variables under which a model's process imports this neighbouring module."""
    workers = {"strata.cli.supervised", "strata.cli.routed"}
    hook = f"import sys\nif {workers} & set(sys.orig_argv): import tests.clients.{module}"
    (folder / "sitecustomize.py").write_text(hook)
    paths = folder, ROOT, os.environ.get("PYTHONPATH", ROOT)
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def restart(agent, model, model_with_a_long_call):
    """`strata serve` gets a SIGTERM in mid-call. Gives the requests of the server that follows."""
    folder = Path(agent.home).parent
    variables = in_workers("slow_call", folder)
    flags = "--alias", ALIAS, "--threads", 1, "--flash-attn", "on", "--spec-type", "none"
    with launch(model_with_a_long_call, *flags, cache_dir=folder / "cache", env=variables) as first:
        process = agent.start(first.url, PROMPT)
        first.wait_for_log(MID_CALL)
        assert first.stop() == 0
    time.sleep(OUTAGE_SECONDS)

    with serving(model) as second:
        requests = watch(second, 1)
        # Only now does it get the agent's port, so that no request goes unwatched.
        http = Server(second.service, bind("127.0.0.1", first.http.base_url.port))
        thread = Thread(target=http.run, daemon=True)
        thread.start()
        finish(process)
        http.should_exit = True
        thread.join()
    return requests


def full_queue(agent, model):
    """Another request has the only place for a while. Gives the refusals and the requests."""
    endless = {"prompt": "a", "max_tokens": 60000, "stream": True, "logit_bias": {"500": 100}}
    with serving(model, parallel=1, max_queue=0) as server:
        server.slow_decode(0.2)
        key = {"x-api-key": API_KEY}
        with server.http.stream("POST", "/v1/completions", json=endless, headers=key):
            requests, refusals = watch(server, 1), []
            start = server.service.start

            async def counting_start(request, *more):
                try:
                    return await start(request, *more)
                except OverloadedError:
                    refusals.append(bool(request.prompt.tools))
                    raise

            server.service.start = counting_start
            process = agent.start(server.url, PROMPT)
            wait_for(lambda: any(refusals) or process.poll() is not None, "a refusal")
            time.sleep(OUTAGE_SECONDS)
        server.slow_decode(0)
        finish(process)
    return sum(refusals), requests


def contexts(agent, model, alias, names):
    """The context that Claude Code reports under each name."""
    with serving(model, alias=alias, ctx_size=49152) as server:
        reports = (finish(agent.start(server.url, "--model", name, "/context")) for name in names)
        sizes = [re.search(r"Tokens:\S* \S+ / (\S+)", report)[1] for report in reports]
    return dict(zip(names, sizes, strict=True))
