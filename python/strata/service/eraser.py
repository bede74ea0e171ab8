"""Removes deleted turns from RAM and disk: their records, their state and their lists of tools.

A turn that a later one rests on must stay. So each is first marked, in a document, and a marked
turn goes once it has no children. The marks also let a restart finish what a crash cut short.

Another model may have read a turn in tokens of its own, and a turn may have no record. There its
state cannot be found, so the scope keeps only the state whose tokens another record has anyway.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial

from strata.engine import Engine
from strata.engine.vision.cache import ImageCache
from strata.prompt import Frontier, PromptInputs
from strata.prompt.frontier import read_ahead_id
from strata.prompt.tools import document_name
from strata.service.explain import Explainer
from strata.service.read_ahead import ReadAhead
from strata.store import Budgets
from strata.tokens import Tokens

_MARK = "deleted/"


class Eraser:
    """Safe to use from any thread but the engine's. It waits for the engine and the disk."""

    def __init__(
        self,
        inputs: PromptInputs,
        engine: Engine,
        explainer: Explainer,
        read_ahead: ReadAhead,
        images: ImageCache | None,
        shared: Budgets | None,
    ) -> None:
        self._records, self._tokenizer = inputs.records, inputs.format.tokenizer
        self._engine, self._explainer, self._read_ahead = engine, explainer, read_ahead
        self._images, self._shared, self._lock = images, shared, threading.Lock()

    def erase(self, scope: bytes, turn_ids: Iterable[str]) -> None:
        for turn_id in turn_ids:
            self._records.put_document(scope, _MARK + turn_id, b"{}")
        self._forget_inputs(scope)
        try:
            self._read_ahead.wait_submitted()
            self._erase_marked()
        finally:
            self._records.scrub()

    def erase_unrecorded(self, scope: bytes, id: str) -> None:
        """Drop the state that no record has, apart from this one, which is being deleted."""
        self._forget_inputs(scope)
        self._read_ahead.wait_submitted()
        self._engine.forget_scope(scope, self._is_kept(scope, id))

    def resume(self) -> None:
        if self._erase_marked():
            self._records.scrub()

    def _forget_inputs(self, scope: bytes) -> None:
        self._tokenizer.forget(scope)
        if self._images:
            self._images.forget(scope)

    def _erase_marked(self) -> int:
        """Says how many turns went."""
        count = 0
        with self._lock:
            for scope, name in self._records.document_names(_MARK):
                turn_id = name.removeprefix(_MARK)
                while turn := self._erase_turn(scope, turn_id):
                    count, turn_id = count + 1, turn.parent or ""
        return count

    def _erase_turn(self, scope: bytes, turn_id: str) -> Frontier | None:
        """Gives the turn, if it is marked and could go."""
        records = self._records
        if records.document(scope, _MARK + turn_id) is None:
            return None
        if (record := records.named(scope, turn_id)) is None:
            self.erase_unrecorded(scope, turn_id)
            self._erase_elsewhere(scope, turn_id)
            self._engine.purge(scope, self._is_kept(scope, turn_id))
            records.delete_document(scope, _MARK + turn_id)
            return None
        ahead = records.named(scope, read_ahead_id(turn_id))
        if records.children(turn_id) > (ahead is not None):
            return None
        if not all(self._erase_record(scope, r.id) for r in (ahead, record) if r):
            return None
        turn = Frontier.of(record)
        self._erase_unused_tools(scope, turn.turn.tools_key)
        self._explainer.forget(turn_id)
        self._read_ahead.forget(turn_id)
        records.delete_document(scope, _MARK + turn_id)
        return turn

    def _erase_record(self, scope: bytes, id: str) -> bool:
        """The state goes first, since only the record says where it is."""
        tokens, keep_tokens = self._records.tokens(id), self._records.shared_with_others(id)
        if tokens is not None and keep_tokens < len(tokens):
            self._erase_elsewhere(scope, id)
            self._engine.forget(scope, tokens, keep_tokens, self._is_kept(scope, id))
        return self._records.remove(id)

    def _erase_elsewhere(self, scope: bytes, id: str) -> None:
        if self._shared:
            self._shared.forget_elsewhere(self._engine.settings.alias, scope, id)

    def _is_kept(self, scope: bytes, id: str) -> Callable[[Tokens], bool]:
        return partial(self._records.has_path, scope, without=id)

    def _erase_unused_tools(self, scope: bytes, key: str) -> None:
        is_stored = self._records.document(scope, document_name(key)) is not None
        # The key is a digest that no model sees, so only a turn with these tools has it.
        if is_stored and not self._records.any_payload_has(scope, key.encode()):
            self._records.delete_document(scope, document_name(key))
