"""Two workers behind a real HAProxy, configured from docs/operations.md."""

import re
from contextlib import ExitStack, suppress
from itertools import count

import anthropic
import httpx
import openai
import pytest

from strata.system.listener import bind
from tests.cli.loop import FLAGS, ToolLoop
from tests.support.assets import ROOT, scripted
from tests.support.process import ServerProcess, launch, wait_for
from tests.support.programs import program
from tests.support.protocols import CHAT, MESSAGES, PROTOCOLS, RESPONSES
from tests.support.sweeps import full_only

pytestmark = full_only

# In the order in which they count.
KEYS = ["x-claude-code-session-id", "session-id", "x-session-id", "prompt_cache_key", "user_id"]
# Clients put their key after the messages, far beyond HAProxy's default buffer of 16 kB.
PADDING = {"padding": "x" * 1_000_000}


class Cluster:
    def __init__(self, workers, proxy):
        self.workers, self.proxy = workers, proxy
        self._salts = map(str, count())

    def request(self, keys):
        """The headers and fields for these keys, with a salt by which to find the requests."""
        headers = {name: key for name, key in keys.items() if "-" in name}
        fields = PADDING | {"cache_salt": next(self._salts)}
        if "prompt_cache_key" in keys:
            fields["prompt_cache_key"] = keys["prompt_cache_key"]
        if "user_id" in keys:
            fields["metadata"] = {"user_id": keys["user_id"]}
        return {"extra_headers": headers, "extra_body": fields}

    def served(self, worker, request):
        salt = {"cache_salt": request["extra_body"]["cache_salt"]}
        return len(worker.http.get("/strata/requests", params=salt).json()["requests"])

    def worker_for(self, keys):
        request = self.request(keys)
        body = {"prompt": "a", "max_tokens": 1} | request["extra_body"]
        self.proxy.http.post("/v1/completions", json=body, headers=request["extra_headers"])
        (worker,) = (worker for worker in self.workers if self.served(worker, request))
        return worker

    def stream(self, loop, request):
        """One round through an SDK's stream helper. Gives whether it read only the floor."""
        url, options = self.proxy.url, {"api_key": "none", "max_retries": 0}
        body = {name: value for name, value in loop.body().items() if value is not None} | request
        if loop.protocol is MESSAGES:
            with anthropic.Anthropic(base_url=url, **options).messages.stream(**body) as stream:
                return loop.take(stream.get_final_message().model_dump())
        client = openai.OpenAI(base_url=f"{url}/v1", **options)
        if loop.protocol is RESPONSES:
            with client.responses.stream(**body) as stream:
                return loop.take(stream.get_final_response().model_dump(warnings=False))
        with client.chat.completions.stream(
            **body, stream_options={"include_usage": True}
        ) as stream:
            reply = stream.get_final_completion().model_dump(warnings=False)
        for call in reply["choices"][0]["message"]["tool_calls"]:
            del call["function"]["parsed_arguments"]
        return loop.take(reply)


def answers(proxy):
    assert proxy.process.poll() is None, proxy.log
    with suppress(httpx.ConnectError):
        return proxy.http.get("/health").is_success


@pytest.fixture
def cluster(tmp_path):
    haproxy = program("haproxy")
    page = (ROOT / "docs/operations.md").read_text()
    configuration = re.search(r"```haproxy\n(.*?)```", page, re.DOTALL)[1]
    with ExitStack() as stack:
        workers = [
            stack.enter_context(launch(scripted(), *FLAGS, cache_dir=tmp_path / name))
            for name in ("one", "two")
        ]
        with bind("127.0.0.1", 0) as free:
            ports = [free.getsockname()[1], *(worker.http.base_url.port for worker in workers)]
        path = tmp_path / "haproxy.cfg"
        path.write_text(re.sub(r":808(\d)\b", lambda m: f":{ports[int(m[1])]}", configuration))
        proxy = ServerProcess([haproxy, "-db", "-f", path])
        stack.callback(proxy.http.close)
        stack.callback(proxy.kill)
        proxy.url = proxy.http.base_url = f"http://127.0.0.1:{ports[0]}"
        wait_for(lambda: answers(proxy), "HAProxy")
        yield Cluster(workers, proxy)


def test_the_first_key_that_a_request_has_chooses_its_worker(cluster):
    for rank, name in enumerate(KEYS):
        assert len({cluster.worker_for({name: f"key-{n}"}) for n in range(8)}) == 2, name
        lesser = [dict.fromkeys(KEYS[rank + 1 :], f"key-{n}") for n in range(8)]
        assert len({cluster.worker_for({name: "fixed"} | keys) for keys in lesser}) == 1, name
    assert len({cluster.worker_for({}) for _ in range(4)}) == 1


def test_conversations_stay_on_their_worker_and_outlive_it(cluster):
    names = {CHAT: "x-session-id", MESSAGES: "user_id", RESPONSES: "prompt_cache_key"}
    conversations = []
    for protocol in PROTOCOLS:
        candidates = [{names[protocol]: f"key-{n}"} for n in range(8)]
        for worker, keys in {cluster.worker_for(keys): keys for keys in candidates}.items():
            conversations.append((worker, ToolLoop(0, protocol), cluster.request(keys)))
    assert len(conversations) == 6

    for at_floor in (False, True, True):
        for _, loop, request in conversations:
            assert cluster.stream(loop, request) == at_floor
    assert [cluster.served(worker, request) for worker, _, request in conversations] == [3] * 6

    killed, survivor = cluster.workers
    killed.kill()
    for worker, loop, request in conversations:
        assert cluster.stream(loop, request) == (worker is survivor)
        assert cluster.stream(loop, request)
