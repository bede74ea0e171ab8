"""A pytest plug-in that has llama.cpp's own server tests start Strata, on models that can be had.

It replaces their `conftest.py`, which downloads dozens of models. No assertion is touched.
"""

import shlex
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

import pytest

from strata.models import resolve
from tests.service.test_infill import MARKERS
from tests.support.assets import CACHE, MINILM, MS_MARCO, scripted
from tests.support.process import STRATA
from tests.trained.peer import free_port

# Their utilities import it, for downloads that none of these tests makes.
sys.modules.setdefault("wget", ModuleType("wget"))

STAND_INS = {
    "bert-bge-small": lambda: resolve(MINILM, CACHE).path,
    "jina-reranker": lambda: resolve(MS_MARCO, CACHE).path,
    "tinyllama-infill": lambda: scripted("attention", template="empty", markers=MARKERS),
}
# Each reason with the patterns of its tests' names.
DO_NOT_APPLY = {
    "it reads llama-server's own debugging log": "test_rerank_skips_prompt_cache*",
    "it counts the tokens of Jina's tokenizer": "test_rerank_usage*",
    "it expects the words of a model that is not to be had": """
        test_infill_with*_input_extra test_with_qwen_model""",
}


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, patterns in DO_NOT_APPLY.items():
            if any(fnmatchcase(item.name, pattern) for pattern in patterns.split()):
                item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(scope="session", autouse=True)
def _strata_for_llama_server():
    """Tests with the same flags share a server, since it keeps nothing that they could see."""
    import utils

    real_start, ports = utils.ServerProcess.start, {}

    def start(server, **options):
        flags = repr(vars(server))
        if flags not in ports:
            server.server_port = ports[flags] = free_port()
            server.server_path = _program(Path(f"cache-{server.server_port}").absolute())
            server.model_file = STAND_INS[server.model_alias]()
            server.model_hf_repo = server.model_hf_file = None
            # Their default is a renderer of templates that Strata does not have.
            server.jinja = True
            real_start(server, **options)
        server.server_port = ports[flags]

    utils.ServerProcess.start = start
    yield
    for server in list(utils.server_instances):
        server.stop()


def _program(cache_dir):
    command = shlex.join([*STRATA, "serve", "--cache-dir", str(cache_dir)])
    (path := cache_dir.with_suffix(".sh")).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o700)
    return path
