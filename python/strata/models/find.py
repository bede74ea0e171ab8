"""Tells a path from a repository or its URL, and keeps converted models."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from huggingface_hub import parse_hf_uri

from strata.errors import StartupError
from strata.llama.files import PART
from strata.models import hub
from strata.models.convert.bert import pooling_configs
from strata.models.convert.weights import convert, output_type
from strata.models.names import HEAD, PROJECTOR, Sidecar
from strata.settings import MODELS_FOLDER

log = logging.getLogger(__name__)

DEFAULT_MODEL = "unsloth/Qwen3.5-4B-GGUF:Q4_K_M"
FALLBACK_MODEL = "HuggingFaceTB/SmolLM3-3B:Q4_0"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
ADDRESS = re.compile(r"\w+://|(?:hf|huggingface)\.co/", re.IGNORECASE)
_INSTEAD = (
    "serving %s instead, which calls tools but needs exact instructions; for a stronger model: "
    "strata serve FILE.gguf, or OWNER/REPO:QUANT"
)


@dataclass(frozen=True)
class FoundModel:
    path: Path
    name: str
    projector: Path | None = None
    # A draft head in a file of its own.
    head: Path | None = None


def resolve(
    model: str | None,
    cache_dir: Path,
    projector: bool | None = False,
    *,
    head: bool | None = False,
    offline: bool = False,
) -> FoundModel:
    """`model` is a GGUF file, `folder[:quant]`, `owner/repo[:quant]`, its URL, or None.

    With None for `projector` or `head`, a repository's is downloaded only along with its model.
    """
    if model is None:
        return _default(cache_dir, projector, head, offline)
    source, quant = _split_quant(model)
    try:
        if (path := Path(model).expanduser()).is_file():
            return _from_file(path)
        if source and (folder := Path(source).expanduser()).is_dir():
            return _from_folder(folder.resolve(), quant, cache_dir)
    # The second is for the home of a user who does not exist.
    except (OSError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise StartupError(f"cannot read {model}: {reason}") from error
    revision = hub.MAIN
    if ADDRESS.match(source):
        source, revision, file = _split_address(source)
        quant = quant or file
    elif not REPOSITORY.fullmatch(source) or source.lower().endswith(".gguf"):
        raise StartupError(f"no model at {model!r}: give a GGUF file, or owner/repo[:quant]")
    repository = hub.Repository(source, revision, offline)
    return _from_hub(repository, quant, cache_dir, {PROJECTOR: projector, HEAD: head})


def _split_quant(model: str) -> tuple[str, str | None]:
    if not (match := re.fullmatch(r"(.+):(\w[^:]*)", model)):
        return model, None
    # Ollama's word for none.
    return match[1], None if match[2] == "latest" else match[2]


def _split_address(address: str) -> tuple[str, str, str | None]:
    """Its repository, its revision and its file."""
    try:
        uri = parse_hf_uri(address)
    except ValueError:
        uri = None
    if uri is None or uri.type != "model":
        raise StartupError(f"{address} is not the address of a model on Hugging Face")
    # The hub's pages show a GGUF beside its repository.
    (file, *_) = parse_qs(urlsplit(address).query).get("show_file_info", [uri.path_in_repo])
    return uri.id, uri.revision or hub.MAIN, file or None


def _default(
    cache_dir: Path, projector: bool | None, head: bool | None, offline: bool
) -> FoundModel:
    try:
        return resolve(DEFAULT_MODEL, cache_dir, projector, head=head, offline=offline)
    except hub.RefusedError as error:
        log.warning("%s", error)
        log.warning(_INSTEAD, FALLBACK_MODEL)
        return resolve(FALLBACK_MODEL, cache_dir, offline=offline)
    except hub.OfflineError:
        # It is cached if the hub refused the other before.
        with suppress(hub.OfflineError):
            found = resolve(FALLBACK_MODEL, cache_dir, offline=offline)
            log.warning(_INSTEAD, FALLBACK_MODEL)
            return found
        raise


def _from_file(path: Path) -> FoundModel:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise StartupError(f"{path} is not a GGUF file")
    return FoundModel(path, PART.sub("", path.name).removesuffix(".gguf"))


def _from_folder(folder: Path, quant: str | None, cache_dir: Path) -> FoundModel:
    if not (folder / "config.json").is_file():
        raise StartupError(f"{folder} is a folder without config.json: name a GGUF file in it")
    # A folder can change under its name, as when a fine-tune is saved again.
    # Of its subfolders only what a conversion reads counts: training adds checkpoints there.
    below = *pooling_configs(folder), *folder.glob("additional_chat_templates/*.jinja")
    files = filter(Path.is_file, sorted([*folder.iterdir(), *below]))
    stamps = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    digest = blake2b(repr(stamps).encode(), digest_size=6).hexdigest()
    target = _converted_path(f"{folder.name}-{digest}", quant, cache_dir)
    if not target.exists():
        convert(folder, target, output_type(quant))
    return FoundModel(target, folder.name)


def _from_hub(
    repository: hub.Repository,
    quant: str | None,
    cache_dir: Path,
    sidecars: dict[Sidecar, bool | None],
) -> FoundModel:
    stem = f"{repository.name}@{repository.revision}".removesuffix(f"@{hub.MAIN}").replace(
        "/", "--"
    )
    target = _converted_path(stem, quant, cache_dir)
    if not target.exists():
        path, beside = repository.fetch(quant, sidecars)
        if path.is_file():
            return FoundModel(path, repository.name, beside.get(PROJECTOR), beside.get(HEAD))
        convert(path, target, output_type(quant))
    return FoundModel(target, repository.name)


def _converted_path(stem: str, quant: str | None, cache_dir: Path) -> Path:
    return cache_dir / MODELS_FOLDER / f"{stem}-{(quant or 'F16').upper()}.gguf"
