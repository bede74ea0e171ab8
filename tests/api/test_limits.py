import json
import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata._core import json_shape
from strata.api import limits
from strata.errors import InvalidRequestError
from tests.api.wire import PATHS, body
from tests.support.assets import ROOT, scripted
from tests.support.sweeps import sweep

awkward_text = st.text('"\\[]{},a\n')
json_values = st.recursive(
    awkward_text | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(awkward_text, inner),
    max_leaves=15,
)


def shape_of(value):
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [shape_of(item) for item in (value.values() if isinstance(value, dict) else value)]
    depth = 1 + max((depth for depth, _ in inner), default=0)
    return depth, max(len(inner), 1) + sum(values for _, values in inner)


@settings(derandomize=True, deadline=None, max_examples=sweep(40, 200))
@given(st.lists(json_values, max_size=3))
def test_the_scan_finds_the_true_shape_and_no_more_in_a_cut_body(value):
    raw, (depth, values) = json.dumps(value).encode(), shape_of(value)
    assert json_shape(raw) == (depth, values)
    cuts = (json_shape(raw[:end]) for end in range(len(raw)))
    assert all(cut[0] <= depth and cut[1] <= values for cut in cuts)


def test_stray_closing_brackets_hide_no_depth():
    with pytest.raises(InvalidRequestError, match="nested"):
        limits.check_structure(b"]" * 50 + b"[" * (limits.MAX_DEPTH + 1))


def test_a_chunked_body_past_the_limit_is_refused(server):
    chunks = (b" " * 2**20 for _ in range(limits.MAX_BODY_BYTES // 2**20 + 1))
    assert server.http.post(PATHS["chat"], content=chunks).status_code == 413


def test_headers_that_never_end_are_refused(server):
    url = server.http.base_url
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nx-long: ".ljust(limits.MAX_HEADER_BYTES + 1))
        assert connection.recv(64).startswith(b"HTTP/1.1 431")


def test_an_offer_of_http_2_costs_a_request_nothing(server):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    assert server.http.post(PATHS["chat"], json=body("chat"), headers=offer).status_code == 200


def test_a_large_agent_request_is_within_every_limit(server):
    messages = [{"role": ("user", "assistant")[i % 2], "content": "[{" * 20} for i in range(4001)]
    tools = [{"name": f"t{i}", "input_schema": {"description": "x" * 500}} for i in range(300)]
    request = body("messages", messages=messages, tools=tools)
    assert server.http.post("/v1/messages/count_tokens", json=request).json()["input_tokens"] > 0


def test_input_past_each_limit_is_refused_under_a_cap_on_memory_and_time():
    command = [sys.executable, "-m", "tests.api.past_limits", scripted("hybrid")]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
