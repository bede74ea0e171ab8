"""The models that a command line names: one by one, in a folder, or in a preset.

A worker does this for the router, since finding a model takes llama.cpp.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec.structs import replace as with_fields

from strata.api.models import Card
from strata.cli.command import as_found, server_settings, settings_from
from strata.cli.preset import FOR_ALL, Line, read_preset
from strata.cli.preset_options import LOAD_AT_START, NAMING, TAGS, by_option, options_from
from strata.engine.setup.fit.choice import AMPLE_TOKENS
from strata.errors import StartupError
from strata.llama.files import PART, purpose_of, size_of
from strata.models import hub, names
from strata.models.find import REPOSITORY
from strata.router.messages import Catalog, CommandLine, Entry
from strata.settings import Routing
from strata.system.stamps import stamp_of

log = logging.getLogger(__name__)

_FOR_ONE = {"alias": "--alias", "mmproj": "--mmproj", "spec_draft_model": "-md", "lora": "--lora"}


@dataclass
class _Source:
    origin: str
    # The options that find the model, unless its lines name another.
    files: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, Line] = field(default_factory=dict)

    @property
    def naming_line(self) -> Line | None:
        return next((line for name, line in self.lines.items() if name in NAMING), None)

    def listed(self, name: str) -> tuple[str, ...]:
        values = self.lines[name].value.split(",") if name in self.lines else ()
        return tuple(filter(None, map(str.strip, values)))


def catalog_of(given: CommandLine, routes: list[str], *, is_start: bool) -> Catalog:
    """Only at the start may it download, and then only what the command line itself names."""
    routing: Routing = given.options["routing"]
    sections = read_preset(routing.models_preset) if routing.models_preset else {}
    common = by_option(sections.pop(FOR_ALL, []))
    unnamed = {name: line for name, line in common.items() if name not in NAMING}
    settings = server_settings(options_from(common, given.typed))
    sources = _sources(given.options["model"], routing, sections, common != unnamed)
    if len(sources) > 1 and (flags := [_FOR_ONE[key] for key in _FOR_ONE if given.options[key]]):
        raise StartupError(f"{flags[0]} suits only one model: put it in a --models-preset")
    has_company = len(sources) > 1 and routing.models_max != 1
    entries = []
    for id, source in sources.items():
        has_its_own = source.origin != "preset" or source.naming_line
        source.lines = (unnamed if has_its_own else common) | source.lines
        aliases, tags = source.listed("alias"), source.listed(TAGS)
        card = Card(id=id, aliases=aliases, tags=tags, source=source.origin)
        is_required = is_start and source.origin == "command_line"
        try:
            entry = _entry(card, source, given, has_company)
            entries.append(_located(entry, source, may_download=is_required))
        except StartupError as error:
            if is_required:
                raise
            log.warning("%s cannot be served: %s", id, error)
            entries.append(Entry(with_fields(card, error=str(error)), None))
    if is_start and not any(entry.options for entry in entries):
        places = " or ".join(map(str, filter(None, (routing.models_dir, routing.models_preset))))
        raise StartupError(f"there is no model that can be served in {places}")
    if not routing.has_several and (options := entries[0].options):
        # One that only sleeps has the name that it would have without the router.
        entries = [replace(entries[0], card=with_fields(entries[0].card, id=options["alias"]))]
    _tell_apart(entries)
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
        has_template=bool(
            purpose.has_template or settings.chat_template or settings.chat_template_file
        ),
        size_bytes=size_of(settings.model),
    )
    options = entry.options | as_found(settings)
    return replace(entry, card=card, options=options, needs_download=False)


def _tell_apart(entries: list[Entry]) -> None:
    owners = {entry.card.id: entry.card.id for entry in entries}
    files: dict[object, str] = {}
    for entry in entries:
        id, options = entry.card.id, entry.options
        for alias in entry.card.aliases:
            owner = owners.setdefault(alias, id)
            if owner != id and entry.card.source != "command_line":
                log.warning("the name %r stays with %s, and is no alias of %s", alias, owner, id)
        if options:
            # As for a fingerprint, a link or a copy that keeps the time is the same file.
            stamp = stamp_of(Path(options["model"]))
            file = (stamp.size_bytes, stamp.modified_ns) if stamp else options["model"]
            options["twin_name"] = "" if files.setdefault(file, id) == id else id


def _sources(
    first: str | None, routing: Routing, sections: dict[str, list[Line]], all_have_a_model: bool
) -> dict[str, _Source]:
    sources: dict[str, _Source] = {}
    for id, source in _in_folder(routing.models_dir) if routing.models_dir else ():
        path = Path(source.files["model"])
        sources[f"{path.parent.name}/{_id_of(str(path))}" if id in sources else id] = source
    typed = [first, *routing.more_models]
    for text in filter(None, typed) if routing.has_several else typed:
        id = _id_of(text) if text else ""
        sources[text if text and id in sources else id] = _Source("command_line", {"model": text})
    for id, lines in sections.items():
        source = sources.get(id) or _Source("preset", {"model": id})
        source.lines = by_option(lines)
        has_a_model = all_have_a_model or source.naming_line or id in sources
        if has_a_model or REPOSITORY.fullmatch(id.partition(":")[0]):
            sources[id] = source
        elif lines:
            choices = ", ".join([FOR_ALL, *sources])
            reason = f"it has no `model` or `hf-repo`, and is none of these sections: {choices}"
            log.warning("%s: [%s] is left out, since %s", lines[0].place, id, reason)
    return sources


def _entry(card: Card, source: _Source, given: CommandLine, has_company: bool) -> Entry:
    options = options_from(source.lines, given.typed)
    if not source.naming_line:
        options["model"] = source.files["model"]
        if options["mmproj_auto"] is not False:
            options["mmproj"] = source.files.get("mmproj")
        options["spec_draft_model"] = options["spec_draft_model"] or source.files.get("head")
    options["alias"] = given.options["alias"]
    if has_company:
        options["most_context_tokens"] = max(options["fit_ctx"] or 0, AMPLE_TOKENS)
    asked = source.lines.get(LOAD_AT_START)
    loads_at_start = asked.is_on if asked else source.origin == "command_line"
    return Entry(card, options, loads_at_start, options["routing"].sleep_idle_seconds)


def _located(entry: Entry, source: _Source, *, may_download: bool) -> Entry:
    assert entry.options
    line, offline = source.naming_line, entry.options["offline"]
    try:
        entry = found(entry, offline=not may_download)
    except StartupError as error:
        if isinstance(error, hub.OfflineError) and line and not offline:
            return replace(entry, needs_download=True)
        raise StartupError(f"{line.place}: {error}" if line else error) from error
    if source.origin != "command_line":
        return entry
    assert entry.options
    others = {source.files["model"], entry.options["alias"]} - {None, entry.card.id}
    aliases = (*entry.card.aliases, *sorted(others))
    return replace(entry, card=with_fields(entry.card, aliases=aliases))


def _in_folder(folder: Path) -> Iterator[tuple[str, _Source]]:
    """A model is a file, or a folder with its parts, its projector and its draft head."""
    for model in names.gguf_models(_names_in(folder)):
        yield _id_of(str(folder / model)), _Source("models_dir", {"model": str(folder / model)})
    for home in sorted(folder.glob("*/")):
        models = names.gguf_models(beside := _names_in(home))
        for model in models:
            files: dict[str, Any] = {"model": str(home / model)}
            for key, kind in (("mmproj", names.PROJECTOR), ("head", names.HEAD)):
                if name := names.sidecar(beside, kind, model):
                    files[key] = home / name
            id = home.name if len(models) == 1 else _id_of(files["model"])
            yield id, _Source("models_dir", files)


def _names_in(folder: Path) -> list[str]:
    """Without hidden files, such as those that macOS puts beside a copy."""
    return [path.name for path in folder.glob("[!.]*.gguf")]


def _id_of(model: str) -> str:
    path = Path(model).expanduser()
    return PART.sub("", path.name).removesuffix(".gguf") if path.exists() else model
