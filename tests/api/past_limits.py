"""Send a server input past each limit. A process of its own, since it caps its memory and CPU."""

import gc
import json
import resource
import sys
from pathlib import Path

from strata.api import limits
from strata.settings import MIB
from tests.api.wire import PATHS, body
from tests.support.protocols import CHAT, RESPONSES, Call, Result, Turn, user
from tests.support.server import serve

SPARE_MEMORY_BYTES = 512 * MIB
SPARE_CPU_SECONDS = 60


def chain(length, link, base="", last=None):
    """Each definition refers to the next."""
    links = {f"d{n}": link({"$ref": f"{base}#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": f"{base}#/$defs/d0", "$defs": links | {f"d{length}": last or {"type": "null"}}}


ANCHORS = {f"d{n}": {"$anchor": f"a{n}", "$ref": f"#a{n + 1}"} for n in range(1200)}
SCHEMAS = [
    (chain(1200, lambda next: next), "deeper"),
    (chain(1200, lambda next: {"type": "object", "properties": {"a": next}}), "deeper"),
    (chain(40, lambda next: {"allOf": [next, next]}), "expanded"),
    (chain(40, lambda next: {"allOf": [next, next]}, last={"items": {"$ref": "#"}}), "expanded"),
    (chain(1200, lambda next: next, "json-schema:///"), "URLs"),
    (chain(1200, lambda next: next, "urn:example:s") | {"$id": "urn:example:s"}, "URLs"),
    ({"$ref": "#a0", "$defs": ANCHORS}, "anchors"),
    ({"properties": {f"p{n}": {"type": "null"} for n in range(3000)}}, "properties"),
    ({"const": "x" * 200_000}, "constant"),
]


def tool(protocol, name, schema):
    fields = {"name": name, "input_schema" if protocol == "messages" else "parameters": schema}
    if protocol == "messages":
        return fields
    return {"type": "function"} | ({"function": fields} if protocol == "chat" else fields)


def cases(protocol):
    """Each as its body, its status, and words of its message."""
    history = "input" if protocol == "responses" else "messages"
    room = limits.MAX_BODY_BYTES - 1000

    def encoded(text="Hello", **fields):
        return json.dumps(body(protocol, text, **fields)).encode()

    def option(raw):
        return encoded(chat_template_kwargs={"x": "HERE"}).replace(b'"HERE"', raw)

    yield b" " * (limits.MAX_BODY_BYTES + 1), 413, "32 MiB"
    yield option(b"[" * limits.MAX_DEPTH + b"]" * limits.MAX_DEPTH), 400, "nested"
    yield option(b"[" * (room // 2) + b"]" * (room // 2)), 400, "nested"
    yield option(b"[" + b"{}," * (room // 3) + b"0]"), 400, "values"
    yield b'{"model": "' + b"\\" * room + b"\\ud800" * 10, 400, "JSON"
    turns = [{"role": "user", "content": "a"}] * (limits.MAX_MESSAGES + 1)
    yield encoded(**{history: turns}), 400, f"limit is {limits.MAX_MESSAGES}"
    tools = [tool(protocol, f"t{i}", {}) for i in range(limits.MAX_TOOLS + 1)]
    yield encoded(tools=tools), 400, f"limit of {limits.MAX_TOOLS}"
    large = {"description": "x" * limits.MAX_SCHEMA_BYTES}
    yield encoded(tools=[tool(protocol, "large", large)]), 400, "tools[large]"
    stop = ["a"] * (limits.MAX_STOP_STRINGS + 1)
    yield encoded(stop=stop, stop_sequences=stop), 400, "stop"
    yield encoded(text="word " * (room // 5)), 400, "tokens"
    yield encoded(text=f"a{' ' * 20_000_000}a"), 400, "tokens"
    yield encoded(text="<think>" * (room // 7)), 400, "tokens"
    if protocol != "messages":
        call = Call("id", "f", '{"a": [' + "0," * 9_000_000 + "0]}")
        messages = [user("Go."), Turn(calls=(call,)), Result("id", "ok")]
        wire = {"chat": CHAT, "responses": RESPONSES}[protocol].body(messages, [])
        yield json.dumps(wire).encode(), 400, "arguments"
    for schema, words in SCHEMAS:
        yield encoded(json_schema=schema), 400, words
        strict = tool(protocol, "f", {"type": "object"} | schema)
        (strict.get("function") or strict)["strict"] = True
        # Where the tool's text overflows the context, that is found first.
        yield encoded(tools=[strict]), 400, words if len(json.dumps(schema)) < 3000 else ""
    rules = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(3000))
    yield encoded(grammar=f'root ::= r0\n{rules}r3000 ::= "a"'), 400, "grammar"


def cap_resources():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    memory_bytes = int(status["VmData"].split()[0]) * 1024 + SPARE_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    usage = resource.getrusage(resource.RUSAGE_SELF)
    cpu_seconds = int(usage.ru_utime + usage.ru_stime) + SPARE_CPU_SECONDS
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))


def main(model):
    with serve(model, ctx_size=2048) as server:
        cap_resources()
        gc.freeze()
        for protocol, path in PATHS.items():
            for content, status, words in cases(protocol):
                response = server.http.post(path, content=content)
                assert response.status_code == status, (path, words, response.text)
                assert words in response.json()["error"]["message"], (path, response.text)
                # httpx keeps what it has sent in a cycle.
                gc.collect()
            assert server.http.post(path, json=body(protocol)).status_code == 200


if __name__ == "__main__":
    main(Path(sys.argv[1]))
