"""Noticing that a served model's files have changed."""

import os
import shutil

import pytest

from strata.llama.files import ModelFiles
from strata.system.stamps import stamp_of


def overwrite_keeping_size_and_time(path):
    before = stamp_of(path)
    # A file's times move in ticks of some milliseconds.
    while stamp_of(path) == before:
        path.write_bytes(b"b" * before.size_bytes)
        os.utime(path, ns=(before.modified_ns, before.modified_ns))


def replace(path):
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    ("act", "is_change"),
    [
        (overwrite_keeping_size_and_time, True),
        (replace, True),
        (lambda path: os.truncate(path, 0), True),
        (lambda path: path.chmod(0o400), False),
        (lambda path: os.link(path, path.with_name("link")), False),
        (lambda path: shutil.copy2(path, path.with_name("same")).replace(path), False),
        (os.unlink, False),
    ],
)
def test_only_other_contents_count(tmp_path, act, is_change):
    paths = [tmp_path / "first", tmp_path / "second"]
    for path in paths:
        path.write_bytes(b"a" * 10_000)
    files = ModelFiles(paths)
    act(paths[1])
    assert files.have_changed() == is_change
