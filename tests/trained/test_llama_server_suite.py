"""llama.cpp's own tests of its server, against Strata. `-s` shows those that do not apply."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.assets import CACHE, ROOT, llama_cpp_source


@pytest.mark.parametrize("part", ["embedding", "rerank", "infill", "router", "sleep"])
def test_those_that_apply_pass(tmp_path, part):
    theirs = llama_cpp_source() / "tools/server/tests"
    for name in "utils.py", f"unit/test_{part}.py":
        shutil.copy(theirs / name, tmp_path)
    paths = os.pathsep.join([str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    env = os.environ | {"PYTHONPATH": paths, "STRATA_TEST_CACHE": str(CACHE.absolute())}
    command = [sys.executable, "-m", "pytest", "-p", "tests.trained.llama_server_suite", "-qrsf"]
    assert subprocess.run([*command, "--tb=short"], cwd=tmp_path, env=env).returncode == 0
