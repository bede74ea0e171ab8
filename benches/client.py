"""One streamed chat completion from any OpenAI-compatible server, timed at the client."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

Json = dict[str, Any]

# A cold read of a long context on a CPU sends nothing for many minutes.
TIMEOUT_SECONDS = 3600


class WorkloadError(Exception):
    """This server cannot finish this workload. The run notes it and goes on."""


@dataclass
class Reply:
    # To the first chunk that has generated content, and to the last.
    first_token_seconds: float = 0.0
    last_token_seconds: float = 0.0
    # To the last chunk of reasoning.
    thought_seconds: float = 0.0
    is_finished: bool = False
    reasoning: str = ""
    text: str = ""
    calls: dict[int, Json] = field(default_factory=dict)
    # The server's own counts, where it gives them.
    read_tokens: int | None = None
    reply_tokens: int | None = None
    prefill_seconds: float | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def written_tokens(self) -> int:
        if self.reply_tokens is None:
            raise WorkloadError("the server reports no usage")
        return self.reply_tokens

    @property
    def tokens_per_second(self) -> float:
        """After the first, which comes with the prompt."""
        seconds = self.last_token_seconds - self.first_token_seconds
        if seconds <= 0:
            raise WorkloadError("the reply came in one piece")
        return (self.written_tokens - 1) / seconds

    def message(self) -> Json:
        """The turn as a faithful client sends it back."""
        message: Json = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = list(self.calls.values())
        return message

    def add(self, chunk: Json, seconds: float) -> None:
        if "prompt_ms" in (timings := chunk.get("timings") or {}):
            self.prefill_seconds = timings["prompt_ms"] / 1000
        if "draft_n" in timings:
            self.drafted_tokens, self.accepted_tokens = (
                timings["draft_n"],
                timings["draft_n_accepted"],
            )
        if "error" in chunk:
            raise WorkloadError(f"error in the stream: {chunk['error']}")
        for choice in chunk.get("choices") or ():
            self.is_finished |= bool(choice.get("finish_reason"))
            if self._add_delta(choice.get("delta") or {}):
                self.first_token_seconds = self.first_token_seconds or seconds
                self.last_token_seconds = seconds
                if not (self.text or self.calls):
                    self.thought_seconds = seconds
        if usage := chunk.get("usage"):
            self.reply_tokens = usage["completion_tokens"]
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.read_tokens = None if cached is None else usage["prompt_tokens"] - cached

    def _add_delta(self, delta: Json) -> bool:
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
        text, calls = delta.get("content") or "", delta.get("tool_calls") or ()
        self.reasoning += reasoning
        self.text += text
        for part in calls:
            call = self.calls.setdefault(part.get("index", 0), tool_call(part.get("id"), "", ""))
            for key in ("name", "arguments"):
                call["function"][key] += (part.get("function") or {}).get(key) or ""
        return bool(reasoning or text or calls)


def tool_call(id: str | None, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._http = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(TIMEOUT_SECONDS, connect=10),
            # llama-server closes a connection after a stream without saying so.
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,
        )

    def get(self, path: str) -> httpx.Response | None:
        """None unless the server answers with success."""
        try:
            response = self._http.get(path)
        except httpx.TransportError:
            return None
        return response if response.is_success else None

    def post(self, path: str, body: bytes) -> bool:
        """Whether the server answers with success."""
        headers = {"content-type": "application/json"}
        return self._http.post(path, content=body, headers=headers).is_success

    def chat(self, body: Json) -> Reply:
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        request = self._http.build_request("POST", "/v1/chat/completions", json=streamed)
        try:
            return self._receive(request)
        except httpx.TransportError as error:
            raise WorkloadError(f"{type(error).__name__}: {error}") from error

    def close(self) -> None:
        self._http.close()

    def _receive(self, request: httpx.Request) -> Reply:
        reply, start = Reply(), time.perf_counter()
        response = self._http.send(request, stream=True)
        try:
            if not response.is_success:
                detail = response.read().decode(errors="replace")[:200]
                raise WorkloadError(f"HTTP {response.status_code}: {detail}")
            for line in response.iter_lines():
                seconds = time.perf_counter() - start
                data = line.removeprefix("data:").strip()
                if line.startswith("data:") and data != "[DONE]":
                    reply.add(json.loads(data), seconds)
        finally:
            response.close()
        if not reply.is_finished:
            raise WorkloadError("the stream ended without a finish reason")
        # A short reply can be held back whole, as the possible start of a call.
        reply.first_token_seconds = reply.first_token_seconds or time.perf_counter() - start
        return reply
