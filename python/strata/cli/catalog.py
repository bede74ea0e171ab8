"""The models that a command line names: one by one, in a folder, or in a preset.

A worker does this for the router, since finding a model takes llama.cpp.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace as with_fields

from strata.api.models import Card
from strata.cli.command import NOTES, as_found, options_of, server_settings, settings_from
from strata.cli.preset import FOR_ALL, LOAD_AT_START, OWN_KEYS, Line, flag_of, read_preset, words_of
from strata.cli.serve import serve
from strata.engine.setup.fit.choice import AMPLE_TOKENS
from strata.errors import StartupError
from strata.llama.files import PART, files_of
from strata.models import hub, names
from strata.models.find import REPOSITORY
from strata.router.messages import Catalog, CommandLine, Entry
from strata.settings import Routing
from strata.system.header import purpose_of

log = logging.getLogger(__name__)

_OPTIONS = options_of(serve, click.Context(serve))
_NAMING = ("model", "more_models", "model_flag", "hf_repo", "hf_file")
_FOR_THE_SERVER = {
    *("host", "port", "api_keys", "api_key_file", "allow_no_key", "cors", "verbose", "hf_token"),
    *("cache_dir", "cache_disk_mib", "models_dir", "models_preset", "models_max"),
    *("models_autoload", "models_default", "list_devices", "--help"),
}
_FOR_ONE = {"alias": "--alias", "mmproj": "--mmproj", "spec_draft_model": "-md", "lora": "--lora"}


@dataclass
class _Source:
    origin: str
    # What finds the model, unless its section says otherwise.
    options: dict[str, Any] = field(default_factory=dict)
    lines: Sequence[Line] = ()


def catalog_of(given: CommandLine, routes: list[str], *, is_start: bool) -> Catalog:
    """Only at the start may it download, and then only what the command line itself names."""
    routing: Routing = given.options["routing"]
    sections = read_preset(routing.models_preset) if routing.models_preset else {}
    for lines in sections.values():
        lines[:] = [line for line in lines if _is_for_a_model(line, notes=is_start)]
    common = sections.pop(FOR_ALL, [])
    sources = dict(_in_folder(routing.models_dir) if routing.models_dir else ())
    is_alone = not routing.has_several
    typed = [given.options["model"], *routing.more_models]
    for text in typed if is_alone else filter(None, typed):
        id = text if (id := _id_of(text or "")) in sources else id
        sources[id] = _Source("command_line", {"model": text})
    for id, lines in sections.items():
        sources.setdefault(id, _Source("preset")).lines = lines
    if len(sources) > 1 and (flags := [_FOR_ONE[key] for key in _FOR_ONE if given.options[key]]):
        raise StartupError(f"{flags[0]} suits only one model: put it in a --models-preset")
    settings = server_settings(_options(common, given, notes=False))
    has_company = len(sources) > 1 and routing.models_max != 1
    entries = []
    for id, source in sources.items():
        if entry := _entry(id, source, common, given, has_company, is_start):
            entries.append(entry)
    if is_alone and entries[0].options:
        entries = [_renamed(entries[0], entries[0].options["alias"])]
    if is_start and not any(entry.options for entry in entries):
        places = " or ".join(map(str, filter(None, (routing.models_dir, routing.models_preset))))
        raise StartupError(f"there is no model that can be served in {places}")
    return Catalog(settings, entries, routes)


def found(entry: Entry, *, offline: bool) -> Entry:
    """With its files' paths in its options, and what their headers say in its card."""
    assert entry.options
    options: dict[str, Any] = entry.options | {"offline": offline or entry.options["offline"]}
    settings = settings_from(**options)
    purpose = purpose_of(settings.model, settings.embeddings, settings.pooling)
    most_tokens = settings.most_context_tokens or purpose.trained_tokens
    card = with_fields(
        entry.card,
        kind=purpose.kind,
        architecture=purpose.architecture,
        context_tokens=settings.ctx_size or min(purpose.trained_tokens, most_tokens),
        trained_tokens=purpose.trained_tokens,
        sees_images=settings.mmproj is not None,
        size_bytes=sum(path.stat().st_size for path in files_of(settings.model)),
    )
    options = entry.options | as_found(settings)
    return replace(entry, card=card, options=options, needs_download=False)


def _entry(
    id: str,
    source: _Source,
    common: list[Line],
    given: CommandLine,
    has_company: bool,
    is_start: bool,
) -> Entry | None:
    lines, is_typed = [*common, *source.lines], source.origin == "command_line"
    by_name = {_name_of(line): line for line in lines}
    is_named = bool(by_name.keys() & _NAMING)
    place = next((f"{line.place}: " for key, line in by_name.items() if key in _NAMING), "")
    if not (is_named or source.options or REPOSITORY.fullmatch(id.partition(":")[0])):
        log.warning("the preset's [%s] is left out: it has no `model` or `hf-repo`", id)
        return None
    aliases, tags = (_listed(by_name.get(key)) for key in ("alias", "--tags"))
    card = Card(
        id=id, aliases=aliases, tags=tags, source="preset" if source.lines else source.origin
    )
    entry = Entry(card, None)
    try:
        options = _options(lines, given, notes=is_start)
        if not is_named:
            options |= {key: options[key] or value for key, value in source.options.items()}
            options["model"] = source.options.get("model", id)
            if options["mmproj_auto"] is False and "mmproj" not in by_name | given.typed:
                options["mmproj"] = None
        most_tokens = max(options["fit_ctx"] or 0, AMPLE_TOKENS) if has_company else None
        options |= {"most_context_tokens": most_tokens, "alias": given.options["alias"] or ""}
        at_start = by_name[LOAD_AT_START].is_on if LOAD_AT_START in by_name else is_typed
        entry = Entry(card, options, at_start, False, options["routing"].sleep_idle_seconds)
        entry = found(entry, offline=not (is_typed and is_start))
    except hub.OfflineError as error:
        if is_named and not options["offline"]:
            return replace(entry, needs_download=True)
        return _unavailable(card, f"{place}{error}", is_typed and is_start)
    except StartupError as error:
        reason = f"{place}{error}" if entry.options else str(error)
        return _unavailable(card, reason, is_typed and is_start)
    assert entry.options
    also = (source.options["model"], entry.options["alias"]) if is_typed else ()
    return replace(entry, card=with_fields(entry.card, aliases=_others(id, *aliases, *also)))


def _unavailable(card: Card, reason: str, is_fatal: bool) -> Entry:
    if is_fatal:
        raise StartupError(reason)
    log.warning("%s cannot be served: %s", card.id, reason)
    return Entry(with_fields(card, error=reason), None)


def _options(lines: Sequence[Line], given: CommandLine, *, notes: bool) -> dict[str, Any]:
    """A later line beats an earlier one, and the command line beats all."""
    typed = {name: value for name, value in given.typed.items() if name not in _NAMING}
    words: list[str] = []
    for name, line in {_name_of(line): line for line in lines}.items():
        try:
            if name == LOAD_AT_START:
                _ = line.is_on
            elif name not in (*OWN_KEYS, *typed, "--tags"):
                words += (own := words_of(line, _OPTIONS))
                # Each alone too, for the line's number.
                context = None if name in _NAMING else serve.make_context("", own)
                for note in context.meta[NOTES] if context and notes else ():
                    _note_once(f"{line.place}: {note}")
        except click.ClickException as error:
            raise StartupError(f"{line.place}: {error.format_message()}") from None
    try:
        return serve.make_context("", words, obj=typed).params
    except click.ClickException as error:
        raise StartupError(f"{lines[-1].place} and above: {error.format_message()}") from None


@cache
def _note_once(note: str) -> None:
    log.info("%s", note)


def _name_of(line: Line) -> str:
    """The same for all spellings of an option."""
    if line.key in OWN_KEYS:
        return line.key
    flag = flag_of(line, _OPTIONS)
    option = _OPTIONS.get(flag)
    return str(option.name) if option and option.expose_value else flag.replace("--no-", "--")


def _is_for_a_model(line: Line, *, notes: bool) -> bool:
    if (is_for_server := _name_of(line) in _FOR_THE_SERVER) and notes:
        log.warning("%s: %s has no effect here: give it on the command line", line.place, line.key)
    return not is_for_server


def _in_folder(folder: Path) -> Iterator[tuple[str, _Source]]:
    """A model is a file, or a folder with its parts, its projector and its draft head."""
    try:
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir()
            home, files = (path, _names_in(path)) if is_folder else (folder, _names_in(folder))
            models = [name for name in names.gguf_models(files) if is_folder or name == path.name]
            for model in models:
                beside = {"mmproj": names.PROJECTOR, "spec_draft_model": names.HEAD}
                options: dict[str, Any] = {"model": str(home / model)}
                for key, kind in beside.items():
                    if is_folder and (name := names.sidecar(files, kind, model)):
                        options[key] = home / name
                id = path.name if is_folder and len(models) == 1 else _id_of(str(home / model))
                yield id, _Source("models_dir", options)
    except OSError as error:
        raise StartupError(f"cannot read {folder}: {error.strerror}") from error


def _names_in(folder: Path) -> list[str]:
    """Without hidden files, such as those that macOS puts beside a copy."""
    return [path.name for path in folder.glob("[!.]*.gguf")]


def _id_of(model: str) -> str:
    path = Path(model).expanduser()
    return PART.sub("", path.name).removesuffix(".gguf") if model and path.exists() else model


def _listed(line: Line | None) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, line.value.split(",")))) if line else ()


def _others(id: str, *aliases: str | None) -> tuple[str, ...]:
    return tuple(name for name in dict.fromkeys(aliases) if name and name != id)


def _renamed(entry: Entry, id: str) -> Entry:
    return replace(entry, card=with_fields(entry.card, id=id, aliases=()))
