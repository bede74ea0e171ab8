"""Each version of the stored formats, which every later release must go on reading.

Never regenerate these bytes: a change that needs that needs a new version and a migration.
"""

import sqlite3
from contextlib import closing

import msgspec
import numpy as np

from strata.api.archive import Archive
from strata.engine.state.head_state import split
from strata.images import ids as images
from strata.request import Scope
from strata.store import Layout
from tests.store.fakes import SCOPE, add_record

STATE_FOLDER = "04ee436e0ebbb533bcfba3fcf40ae9bd-checkpoints"
STATE_FILES = {
    "48898f43c10b08dcdc3660b08b7a31fe.state": """
        53545241544153540100000004ee436e0ebbb533bcfba3fcf40ae9bd48898f43c10b08dcdc3660b08b7a31fe
        0000000000000000000000000000000000000000050000000200000000000000050000000000000073636f70
        6505000000060000004dd657d4e923c9db694a3b0858650afc6669727374c45a5e3f2e6f1213b51d3bd4aeb1
        aa1d
    """,
    "6638219495ca37cc6a7367650b9a50cf.state": """
        53545241544153540100011004ee436e0ebbb533bcfba3fcf40ae9bd6638219495ca37cc6a7367650b9a50cf
        ae711bac2802571924e3d83d0bb569b103000000050000000000000002000000050000000000000073636f70
        650744851e27b1b8848930d5b6bd56d26573746174650000003f000080bfe9c8d3589c32d865fa09e90d64d0
        a9eb
    """,
    "ae711bac2802571924e3d83d0bb569b1.state": """
        53545241544153540100001004ee436e0ebbb533bcfba3fcf40ae9bdae711bac2802571924e3d83d0bb569b1
        48898f43c10b08dcdc3660b08b7a31fe02000000050000000100000000000000060000000000000073636f70
        65070000009be24f1de120f39f7f59a82bc9dca7387365636f6e64aa86334b877bf852ca853dbe8b30d0ab
    """,
}
DATABASE = """
BEGIN TRANSACTION;
CREATE TABLE documents (
    scope BLOB NOT NULL, name TEXT NOT NULL, parent TEXT, body BLOB NOT NULL,
    checksum BLOB NOT NULL, UNIQUE (scope, name)
);
INSERT INTO "documents" VALUES(X'73636F7065', 'resp', 'earlier', X'7B7D', X'8C61AF0BF5470FE0');
CREATE TABLE records (
    id TEXT NOT NULL UNIQUE, scope BLOB NOT NULL, history BLOB NOT NULL, parent TEXT,
    shared INTEGER NOT NULL, tokens BLOB NOT NULL, aliases TEXT NOT NULL, payload BLOB NOT NULL,
    checksum BLOB NOT NULL
);
INSERT INTO "records" VALUES('a', X'73636F7065', X'68686868686868686868686868686868', NULL, 0,
    X'0500000006000000', '["call_1"]', X'7475726E', X'859ED82E36756A7A');
INSERT INTO "records" VALUES('b', X'73636F7065', X'68686868686868686868686868686868', 'a', 2,
    X'07000000', '[]', X'', X'F7FBD5643B1479E7');
COMMIT;
PRAGMA user_version = 1;
"""
# Version 2: a token and an image, with a draft head's state.
LAYERS_FILE = "04ee436e0ebbb533bcfba3fcf40ae9bd-layers/bf7ff760c823f230282d42955498ab89.state"
LAYERS_DIGITS = """
    53545241544153540200000004ee436e0ebbb533bcfba3fcf40ae9bdbf7ff760c823f230282d42955498ab89
    0000000000000000000000000000000000000000050000000500000000000000310000000000000073636f70
    6505000000a7e0c9f3adebb986ffffeffffcffffff0ea87154330ee668c1574dea5a650ab26d6f64656c6865
    61640400000000000000666666666666666666666666666666665354524154412d4d54502d4845414431859d
    22b66719964a135d10cf8311aa4a
"""
IMAGE, IMAGE_DIGEST = "iVBORw0KGgo", "041482648675905928777602756907600600620"


def test_state_files_of_version_1(tmp_path, start):
    folder = tmp_path / "cache" / "state" / STATE_FOLDER
    folder.mkdir(parents=True)
    for name, digits in STATE_FILES.items():
        (folder / name).write_bytes(bytes.fromhex(digits))

    restore = start().load(np.array([5, 6, 7]), 3)
    segments = [
        (segment.start, segment.end, segment.blob.tobytes()) for segment in restore.segments
    ]
    assert segments == [(0, 2, b"first"), (2, 3, b"second")]
    assert restore.checkpoint.tobytes() == b"state"
    assert restore.logits.tolist() == [0.5, -1]


def test_a_state_file_of_version_2(tmp_path, start):
    path = tmp_path / "cache" / "state" / LAYERS_FILE
    path.parent.mkdir(parents=True)
    path.write_bytes(bytes.fromhex(LAYERS_DIGITS))

    cells = images.slice_ids(images.key_of(images.digest_of(IMAGE), b"projector"), 0, 4, 2)
    [segment] = start(Layout.SEGMENTS).load(np.insert(cells, 0, 5), 5).segments
    assert [part.tobytes() for part in split(segment.blob, b"f" * 16)] == [b"model", b"head"]


def test_a_database_of_version_1_is_migrated_by_the_first_write(tmp_path, open_records):
    (tmp_path / "cache").mkdir()
    with closing(sqlite3.connect(tmp_path / "cache" / "records.sqlite3")) as connection:
        connection.executescript(DATABASE)

    for version in (1, 2):
        records = open_records()
        assert [record.id for record in records.under(b"h" * 16)] == ["b", "a"]
        assert records.named(SCOPE, "call_1").payload == b"turn"
        assert records.tokens("b").tolist() == [5, 6, 7]
        assert records.document(SCOPE, "resp") == b"{}"
        with closing(sqlite3.connect(tmp_path / "cache" / "records.sqlite3")) as connection:
            assert connection.execute("PRAGMA user_version").fetchone() == (version,)
        add_record(records, f"new {version}", np.array([-2], np.int32), history=b"n" * 16)
        records.close()


def test_an_image_in_schema_2(open_records):
    records, scope = open_records(), Scope("owner")
    message = {"role": "user", "text": f"\ufdd0\ufdd0 \ufdd0{IMAGE_DIGEST}"}
    turn = msgspec.json.encode({"messages": [message], "images": {IMAGE_DIGEST: IMAGE}})
    records.put_document(scope.key, "turn:resp_1", turn)
    records.put_document(scope.key, "resp_1", b"{}", "turn:resp_1")

    history = Archive(records).history(scope, "resp_1")
    assert history.images == {images.digest_of(IMAGE): IMAGE}
    # What goes into the hash of a record's history.
    hashed = images.hashable(history.messages[0].text, b"projector")
    assert hashed == "\ufdd0 ".encode() + b"\xffprojector" + IMAGE_DIGEST.encode()
