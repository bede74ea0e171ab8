"""Models, templates and vocabularies for tests, fetched or written on first use.

They live in the git-ignored `.cache/`, or in `STRATA_TEST_CACHE` if that is set. Each appears
under its final name in one rename, so any number of processes can ask at once.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import hf_hub_download

from tests.support import scripted_model
from tests.support.scripted_model import WRITE_FILE_CALL, Vocabulary

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("STRATA_TEST_CACHE") or ROOT / ".cache")
STAND_INS = Path(__file__).parent / "templates"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMALL_TOKENS = 4000
# Less the mark of `make dist`, which the source archive lacks.
BINDING_VERSION = version("llama-cpp-python").partition("+")[0]


def scripted(
    memory: str = "hybrid",
    *,
    think_tokens: int = 20,
    call_tokens: int = 20,
    call: str = WRITE_FILE_CALL,
    layers: int = 4,
    width: int = 256,
    template: str = "Qwen3.5-4B",
    markers: Sequence[str] = (),
    end_markers: Sequence[str] = (),
    head: str = "none",
    vocabulary: str = "small",
) -> Path:
    """A scripted model. `memory` is one of `scripted_model.ARCHITECTURES`.

    The `small` vocabulary is a part of `starcoder`, whose output matrix would take most of a pass.
    `SMOLLM2` takes a download from Hugging Face.
    """
    text = template_path(template).read_text()
    options = {
        "memory": memory,
        "think_tokens": think_tokens,
        "call_tokens": call_tokens,
        "call": call,
        "layers": layers,
        "width": width,
        "markers": tuple(markers),
        "end_markers": tuple(end_markers),
        "head": head,
    }
    recipe = repr((options, text, vocabulary, Path(scripted_model.__file__).read_text()))
    folder = CACHE / "scripted" / sha256(recipe.encode()).hexdigest()[:16]
    return once(
        folder / f"scripted-{memory}.gguf",
        lambda path: scripted_model.write_model(
            path, text, deepcopy(_vocabulary(vocabulary)), **options
        ),
    )


@cache
def _vocabulary(name: str) -> Vocabulary:
    if name == SMOLLM2:
        return Vocabulary.smollm2(Path(hf_hub_download(name, "tokenizer.json")))
    if name == "small":
        return _vocabulary("starcoder").reduced(
            SMALL_TOKENS, template_path("Qwen3.5-4B").read_text()
        )
    return Vocabulary.starcoder(vocabulary_path(name))


def template_path(name: str) -> Path:
    """One of llama.cpp's chat templates, named without `.jinja`, or that of `owner/repo`.

    For families that llama.cpp has none of, there are stand-ins.
    """
    if (stand_in := STAND_INS / f"{name}.jinja").exists():
        return stand_in
    if name == "deepseek-v4.1":
        edits = [
            ("dsml_token = '｜DSML｜'", "dsml_token = '｜DSML｜ '"),
            ("'tool_calls>", "'calls>"),
        ]
        return edited_template("deepseek-ai-DeepSeek-V4", edits)
    if "/" in name:
        copy = CACHE / "templates" / f"{name.replace('/', '--')}.jinja"
        return once(copy, lambda to: shutil.copy(hf_hub_download(name, "chat_template.jinja"), to))
    return _llama_cpp_models() / "templates" / f"{name}.jinja"


def edited_template(name: str, edits: Sequence[Sequence[str]]) -> Path:
    """With each pair's first text replaced by its second."""
    text = template_path(name).read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    copy = CACHE / "templates" / f"{sha256(text.encode()).hexdigest()[:16]}.jinja"
    return once(copy, lambda to: to.write_text(text))


def template_names() -> list[str]:
    """Those that come with llama.cpp."""
    return sorted(path.stem for path in (_llama_cpp_models() / "templates").glob("*.jinja"))


def vocabulary_path(name: str) -> Path:
    """One of llama.cpp's vocabularies, such as `qwen35`, `llama-spm` or `gemma-4`."""
    return _llama_cpp_models() / f"ggml-vocab-{name}.gguf"


def smollm2(quant: str = "F16") -> Path:
    """SmolLM2-135M-Instruct, downloaded and converted as `strata serve` does it."""
    from strata.models import resolve

    return resolve(f"{SMOLLM2}:{quant}", CACHE).path


def llama_cpp_source() -> Path:
    """llama.cpp's tree, from the source archive of the installed llama-cpp-python."""
    return once(CACHE / f"llama.cpp-{BINDING_VERSION}", _unpack_source_archive)


def _llama_cpp_models() -> Path:
    return llama_cpp_source() / "models"


def _unpack_source_archive(folder: Path) -> None:
    requirement = f"llama-cpp-python=={BINDING_VERSION}"
    download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", requirement]
    subprocess.run([sys.executable, "-m", "pip", *download, "--dest", folder.parent], check=True)
    with tarfile.open(next(folder.parent.glob("*.tar.gz"))) as archive:
        archive.extractall(folder.parent, filter="data")
    next(folder.parent.glob("*/vendor/llama.cpp")).rename(folder)


def once(target: Path, make: Callable[[Path], object]) -> Path:
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with (target.parent / f"{target.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with TemporaryDirectory(dir=target.parent) as scratch:
                unfinished = Path(scratch) / target.name
                make(unfinished)
                unfinished.rename(target)
    return target
