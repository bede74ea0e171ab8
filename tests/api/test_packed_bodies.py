import gzip
import json
import re

import pytest
import zstandard

from strata.api.limits import MAX_BODY_BYTES
from tests.api.wire import PATHS, body

PACK = {"gzip": gzip.compress, "zstd": zstandard.compress}
each_encoding = pytest.mark.parametrize("encoding", PACK)


def send(server, content, encoding, path=PATHS["chat"]):
    return server.http.post(path, content=content, headers={"content-encoding": encoding})


@each_encoding
def test_a_packed_body_is_read_on_every_protocol(server, encoding):
    for protocol, path in PATHS.items():
        raw = json.dumps(body(protocol, "A needle", max_tokens=1)).encode()
        in_two_frames = PACK[encoding](raw[:20]) + PACK[encoding](raw[20:])
        assert send(server, in_two_frames, encoding, path).status_code == 200
        assert "A needle" in server.text_of(server.last.prompt_ids)


@each_encoding
def test_the_limit_holds_once_it_is_unpacked(server, encoding):
    response = send(server, PACK[encoding](b" " * 2**20) * 1000, encoding)
    assert response.status_code == 413
    assert f"{MAX_BODY_BYTES // 2**20} MiB" in response.text


@each_encoding
def test_a_damaged_body_names_the_cause(server, encoding):
    packed = PACK[encoding](json.dumps(body("chat")).encode())
    for content in (b"{}" + packed, packed[:-12]):
        response = send(server, content, encoding)
        assert response.status_code == 400
        assert re.search(f"not valid {encoding}|truncated", response.json()["error"]["message"])


def test_another_encoding_is_refused_by_name(server):
    response = send(server, b"{}", "br")
    assert (response.status_code, "'br'" in response.text) == (415, True)
