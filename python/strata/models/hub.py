"""Downloads from Hugging Face, into its client's own cache. What is cached needs no network."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from strata.errors import StartupError
from strata.llama.files import parts
from strata.models import names
from strata.models.convert.config import read_config
from strata.models.convert.weights import output_type

log = logging.getLogger(__name__)

T = TypeVar("T")

MAIN = "main"
LISTING_TIMEOUT_SECONDS = 30
RETRY_WAITS_SECONDS = (1, 2, 4)
REFUSALS = (401, 403, 404)
# The hub's last list of the repository's files. By the cached files alone, a name could be taken
# for another model than it is on the hub.
LISTING_FILE = "strata-files"


class UnavailableError(StartupError):
    """The hub gave no answer that can be used."""


class RefusedError(UnavailableError):
    """The hub refuses the repository."""


class OfflineError(UnavailableError):
    """The user forbids asking the hub."""


class Fetched(NamedTuple):
    # A GGUF's first file, or a folder of safetensors.
    path: Path
    sidecars: dict[names.Sidecar, Path | None]


@dataclass
class Repository:
    name: str
    revision: str = MAIN
    offline: bool = False

    def fetch(self, quant: str | None, sidecars: Mapping[names.Sidecar, bool | None]) -> Fetched:
        """A sidecar with None is downloaded only along with its model, and with False never."""
        cached = self._cached_model(quant)
        if cached and cached[1].is_dir():
            return Fetched(cached[1], {})
        if not cached and not names.gguf_models(self._listing[1]):
            return Fetched(self._download_safetensors(quant), {})
        model = cached[0] if cached else self._listed_model(quant)
        wanted = [kind for kind, wish in sidecars.items() if wish is not False]
        if cached:
            found = {kind: self._cached_sidecar(kind, model, sidecars[kind]) for kind in wanted}
            return Fetched(cached[1], found)
        # First, since a cached model does not ask again.
        found = {kind: self._download_sidecar(kind, model) for kind in wanted}
        return Fetched(self._download(parts(model))[0], found)

    def _cached_model(self, quant: str | None) -> tuple[str, Path] | None:
        listed = self._last_listing()
        found = self._in_snapshots(quant, listed)
        if quant or (found and (listed or found[1].is_dir() or names.bits_of(found[0]) == 4)):
            return found
        # What happens to be cached, such as a BF16, need not be the one to prefer.
        try:
            return self._in_snapshots(None, self._listing[1])
        except UnavailableError:
            if found := self._in_snapshots(None, ()):
                return found
            raise

    def _in_snapshots(self, quant: str | None, listed: Collection[str]) -> tuple[str, Path] | None:
        for snapshot, files in self._snapshots():
            models = names.gguf_models({*files, *listed})
            if (model := names.chosen(models, quant)) and model in names.gguf_models(files):
                return model, snapshot / model
            if not models and names.safetensors_weights(files) and "tokenizer.json" in files:
                return "", snapshot
        return None

    def _listed_model(self, quant: str | None) -> str:
        models = names.gguf_models(self._listing[1])
        if model := names.chosen(models, quant):
            return model
        offered = ", ".join(sorted(set(map(names.quant_of, models))))
        raise StartupError(f"{self.name} has no {quant}; it has {offered}")

    def _cached_sidecar(self, kind: names.Sidecar, model: str, may_ask: bool | None) -> Path | None:
        for snapshot, files in self._snapshots():
            if name := names.sidecar(files, kind, model):
                return snapshot / name
        try:
            return self._download_sidecar(kind, model) if may_ask else None
        except UnavailableError as error:
            # The repository may have none, as when the head is inside the model.
            log.warning("cannot look for a projector or a draft head: %s", error)
            return None

    def _download_sidecar(self, kind: names.Sidecar, model: str) -> Path | None:
        name = names.sidecar(self._listing[1], kind, model)
        return self._download([name])[0] if name else None

    def _download_safetensors(self, quant: str | None) -> Path:
        files = self._listing[1]
        weights = names.safetensors_weights(files)
        if not weights or "config.json" not in files:
            raise StartupError(f"{self.name} has neither a GGUF nor safetensors with a config.json")
        # Whatever can be refused is refused before gigabytes are fetched. The weights come last,
        # so a snapshot that has them is complete.
        output_type(quant)
        folder = self._download([name for name in names.DESCRIPTIONS if name in files])[0].parent
        read_config(folder)
        self._download(weights)
        return folder

    @property
    def _folder(self) -> Path:
        return Path(constants.HF_HUB_CACHE) / f"models--{self.name.replace('/', '--')}"

    def _snapshots(self) -> Iterator[tuple[Path, set[str]]]:
        """The revision's, newest first, each with its files. One with no name is the main one's."""
        refs = self._folder / "refs"
        commits = {name: (refs / name).read_text(errors="replace") for name in _files_in(refs)}
        found = self._folder.glob("snapshots/*")
        for folder in sorted(found, key=lambda path: path.stat().st_mtime, reverse=True):
            revisions = [name for name in commits if commits[name] == folder.name] or [MAIN]
            if self.revision in (folder.name, *revisions):
                yield folder, _files_in(folder)

    @property
    def _listing_file(self) -> Path:
        suffix = "" if self.revision == MAIN else "@" + quote(self.revision, safe="")
        return self._folder / (LISTING_FILE + suffix)

    def _last_listing(self) -> list[str]:
        with suppress(OSError, UnicodeError):
            return self._listing_file.read_text("utf-8").splitlines()
        return []

    @cached_property
    def _listing(self) -> tuple[str, list[str]]:
        """The revision's commit and its files."""
        revision = None if self.revision == MAIN else self.revision
        info = self._ask(HfApi().model_info, revision=revision, timeout=LISTING_TIMEOUT_SECONDS)
        files = [sibling.rfilename for sibling in info.siblings or ()]
        _remember(self._listing_file, "\n".join(files))
        return info.sha or self.revision, files

    def _download(self, files: list[str]) -> list[Path]:
        log.info("downloading from %s: %s", self.name, ", ".join(files))
        commit = self._listing[0]
        paths = [Path(self._ask(hf_hub_download, filename=name, revision=commit)) for name in files]
        # The hub's client does this only where it is given the revision's name.
        _remember(self._folder / "refs" / self.revision, commit)
        return paths

    def _ask(self, call: Callable[..., T], **arguments: Any) -> T:
        if self.offline or constants.HF_HUB_OFFLINE:
            cause = "--offline" if self.offline else "HF_HUB_OFFLINE"
            raise OfflineError(f"{self.name} is not cached, and {cause} forbids a download")
        waits = iter(RETRY_WAITS_SECONDS)
        while True:
            try:
                return call(self.name, **arguments)
            # The hub's client lets its HTTP library's errors through, and has changed libraries.
            except Exception as error:
                if (status := _status_of(error)) in REFUSALS:
                    raise RefusedError(
                        f"Hugging Face refuses {self.name} (HTTP {status}): check the name, and "
                        "set HF_TOKEN if the model is gated or private"
                    ) from error
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                # One with a number is this machine's, such as a full disk.
                if getattr(error, "errno", None) or (seconds := next(waits, None)) is None:
                    raise UnavailableError(f"cannot download {self.name}: {reason}") from error
                log.warning("cannot download %s: %s; trying again", self.name, reason)
                time.sleep(seconds)


def _files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _remember(path: Path, text: str) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")


def _status_of(error: Exception) -> int | None:
    # A file's refusal comes wrapped, as a miss in the cache.
    answers = (each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError))
    return next((answer.response.status_code for answer in answers), None)
