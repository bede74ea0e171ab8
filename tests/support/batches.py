"""What is in a batch, which llama.cpp does not tell: noted as each token is handed to it."""

from typing import NamedTuple

from strata.llama import batch as batch_module

_real_clear, _real_add = batch_module._clear, batch_module._add_token
_contents = {}


class Entry(NamedTuple):
    sequence: int
    token: int


def entries_of(batch):
    return _contents[batch]


def _clear(batch):
    _contents[batch] = []
    _real_clear(batch)


def _add_token(batch, sequence, token):
    _contents[batch].append(Entry(sequence, token))
    return _real_add(batch, sequence, token)


batch_module._clear, batch_module._add_token = _clear, _add_token
