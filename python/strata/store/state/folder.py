"""The files of one fingerprint."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128_digest

from strata.settings import Settings
from strata.store.folders import STATE_FOLDER, make_private_folder
from strata.store.state import file as state_file
from strata.store.state.budgets import Budgets
from strata.store.state.file import DamagedFileError, Header
from strata.store.state.listing import ListedFile, delete, label, list_files
from strata.store.state.types import Body, Layout

log = logging.getLogger(__name__)


class StateFolder:
    """Raises OSError if the folder cannot be made, or another process keeps state in it."""

    def __init__(
        self, layout: Layout, fingerprint: bytes, settings: Settings, budgets: Budgets
    ) -> None:
        self._budgets = budgets
        self._names = [settings.model.name, *filter(None, [settings.alias])]
        self.fingerprint = xxh3_128_digest(fingerprint + os.fsencode(settings.twin_name))
        self.path = settings.cache_dir / STATE_FOLDER / f"{self.fingerprint.hex()}-{layout.value}"
        budgets.claim(settings.alias, self.path)
        self._has_unread_files = False

    def read_headers(self) -> dict[ListedFile, Header]:
        """The sound files, oldest first. Damaged ones are deleted."""
        headers = {}
        for file in sorted(list_files(self.path)):
            try:
                headers[file] = state_file.read_header(file.path, self.fingerprint)
            except DamagedFileError as error:
                log.warning("dropped the state file %s: %s", file.path.name, error)
                delete(file.path)
            except OSError as error:
                log.warning("left the state file %s for the next start: %s", file.path.name, error)
                self._has_unread_files = True
                self._budgets.set_aside(file)
        return headers

    def reject(self, file: ListedFile) -> None:
        """It has no place in the trie, unless it rests on a file that could not be read."""
        if self._has_unread_files:
            self._budgets.set_aside(file)
        else:
            delete(file.path)

    def write(self, header: Header, body: Body, used_at: float) -> None:
        # Every time, since the user may delete the cache under a running server.
        self._budgets.renew()
        make_private_folder(self.path)
        label(self.path, self._names)
        state_file.write(path := self._path_of(header.name), header, body)
        # The newest state is written first, so the time of writing would mislead.
        with suppress(OSError):
            os.utime(path, (used_at, used_at))

    def read(self, name: bytes, mapped: bool = False) -> Body:
        return state_file.read_body(self._path_of(name), self.fingerprint, mapped)

    def delete(self, name: bytes) -> None:
        delete(self._path_of(name))

    def _path_of(self, name: bytes) -> Path:
        return self.path / state_file.file_name(name)
