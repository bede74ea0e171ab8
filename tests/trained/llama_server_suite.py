"""A pytest plug-in that has llama.cpp's own server tests start Strata, on models that can be had.

It replaces their `conftest.py`, which downloads dozens of models. No assertion is touched.
"""

import os
import shlex
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

import pytest

from strata.models import resolve
from tests.service.test_infill import MARKERS
from tests.support.assets import CACHE, MINILM, MS_MARCO, scripted, smollm2
from tests.support.process import STRATA
from tests.trained.peer import free_port

# Their utilities import it, for downloads that none of these tests makes.
sys.modules.setdefault("wget", ModuleType("wget"))

# They go into a hub cache of the run's own, under the names that the tests ask for.
STAND_INS = {
    "bert-bge-small-GGUF/ggml-model-f16": lambda: resolve(MINILM, CACHE).path,
    "jina-reranker-v1-tiny-en-GGUF/ggml-model-f16": lambda: resolve(MS_MARCO, CACHE).path,
    "tinygemma3-GGUF/Q8_0": smollm2,
    "test-model-stories260K/F32": lambda: scripted("attention"),
    "test-model-stories260K-infill/F32": lambda: scripted(template="empty", markers=MARKERS),
}
# llama-server's router lists its whole cache, and Strata only what it is given.
PRESET = "".join(f"[ggml-org-dev/{name.replace('/', ':')}]\n" for name in [*STAND_INS][2:])
# For the tests of its queue, llama-server can be told to take two seconds over a request.
SLOW_TOKENIZE = """
import sys, time, strata.system.pacing as pacing
pacing.pace = lambda chars=0: time.sleep(2 * (sys._getframe(1).f_code.co_name == "_tokenized"))
"""
# Each reason with the patterns of its tests' names.
DO_NOT_APPLY = {
    "it reads llama-server's own debugging log": "test_rerank_skips_prompt_cache*",
    "it counts the tokens of Jina's tokenizer": "test_rerank_usage*",
    "it expects the words of a model that is not to be had": """
        test_infill_with*_input_extra test_with_qwen_model""",
    "no request makes Strata download or delete a model": """
        test_router_download_* test_router_delete_* test_router_*_sidecars""",
    "a preset on the hub is not read": "test_router_remote_preset",
    "Strata does not list the hub's cache": "test_router_dedup_cache_models",
    "workers have no port": "test_router_child_refuses_browser_requests",
    "it serves beyond loopback with no key": "test_router_restricted_cors_*",
    "/models has no `memory` field": "test_router_memory_margin_*",
    "it wants a `build_info` that starts with b": "test_router_props",
    "a 401 has OpenAI's `type`, not llama-server's": "test_router_api_key_required",
    "there is no /chat/completions/input_tokens": "test_server_sleep_token_counting_wake",
    "it reads metrics under llama-server's names": "test_*_read_only_endpoints test_*_buckets",
}


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, patterns in DO_NOT_APPLY.items():
            if any(fnmatchcase(item.name, pattern) for pattern in patterns.split()):
                item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(scope="session")
def _folder():
    for name, model in STAND_INS.items():
        repository, file = name.split("/")
        snapshot = Path(f"hub/models--ggml-org-dev--{repository}/snapshots/0")
        snapshot.mkdir(parents=True)
        (snapshot / f"{file}.gguf").symlink_to(model().absolute())
    for name in "tmp", "slow":
        Path(name).mkdir()
    Path("slow/sitecustomize.py").write_text(SLOW_TOKENIZE)
    Path("models.ini").write_text(PRESET)
    # By their flags: tests of a model that keeps nothing can share its server.
    shared = {}
    yield shared
    for server in shared.values():
        server.stop()


@pytest.fixture(autouse=True)
def _strata_for_llama_server(_folder, monkeypatch, request):
    import utils

    real_start, real_url = utils.ServerProcess.start, utils.ServerProcess.make_url
    monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub").absolute()))
    if "queue" in request.node.name:
        monkeypatch.setenv("PYTHONPATH", str(Path("slow").absolute()), prepend=os.pathsep)

    def start(server, **options):
        if (flags := repr(vars(server))) in _folder:
            server.server_port = _folder[flags].server_port
            return
        server.server_port = free_port()
        server.server_path = _program(Path(f"cache-{server.server_port}").absolute())
        # They turn Jinja off, and give the router a batch that is below Strata's least.
        server.jinja, server.n_batch, server.n_threads = True, max(server.n_batch, 32), 1
        if server.models_preset:
            server.models_dir = next(Path("hub").glob("*stories260K/snapshots/0"))
        elif not server.model_hf_repo:
            server.models_preset = "models.ini"
        real_start(server, **options)
        if server.model_hf_repo and not server.sleep_idle_seconds:
            _folder[flags] = server

    def make_url(server, path, host=None):
        # Strata has only OpenAI's form of that route.
        return real_url(server, "/completions" if path == "/completion" else path, host)

    monkeypatch.setattr(utils.ServerProcess, "start", start)
    monkeypatch.setattr(utils.ServerProcess, "make_url", make_url)
    yield
    for server in utils.server_instances - set(_folder.values()):
        server.stop()


def _program(cache_dir):
    command = shlex.join([*STRATA, "serve", "--cache-dir", str(cache_dir)])
    (path := cache_dir.with_suffix(".sh")).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o700)
    return path
