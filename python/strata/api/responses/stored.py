"""What a request can name in the archive: an earlier response, and its output items."""

import msgspec
from msgspec import Struct

from strata.api.archive import Archive, StoredChain
from strata.api.failures import UnknownResponseError
from strata.api.responses.wire import Item
from strata.api.turn_ids import turn_id_in
from strata.errors import InvalidRequestError
from strata.request import Scope

ID_PREFIX = "resp_"


class _Response(Struct):
    output: list[Item]


def previous(archive: Archive, scope: Scope, id: str | None) -> StoredChain:
    if not id:
        return StoredChain()
    if id.startswith(ID_PREFIX) and (found := archive.history(scope, id)):
        return found
    message = f"previous response {id!r:.100} not found; send the full history as input"
    raise UnknownResponseError(message, "previous_response_id")


def resolved(archive: Archive, scope: Scope, items: list[Item]) -> list[Item]:
    """The items, with each reference replaced by the stored output item that it names."""
    known: dict[str | None, Item] = {}

    def referent(id: str | None) -> Item:
        if id not in known and (turn_id := turn_id_in(id)):
            known.update((item.id, item) for item in _output(archive, scope, ID_PREFIX + turn_id))
        if id not in known:
            message = f"item {id!r:.100} not found; send the full history as input"
            raise InvalidRequestError(message, "input")
        return known[id]

    return [referent(item.id) if item.kind == "item_reference" else item for item in items]


def _output(archive: Archive, scope: Scope, id: str) -> list[Item]:
    body = archive.scope_of(scope.owner, id) == scope and archive.body(scope.owner, id)
    return msgspec.json.decode(body, type=_Response).output if body else []
