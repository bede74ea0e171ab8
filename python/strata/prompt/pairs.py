"""A reranker's input: a query and a document, whose text never becomes a control token."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from strata.tokens import Tokens

_PLACES = re.compile(r"\{(query|document)\}")


class PairFormat:
    """`parts` are token ids, and texts with the places `{query}` and `{document}`."""

    def __init__(self, parts: Sequence[int | str], tokenize_plainly: Callable[[str], Tokens]):
        self._parts, self._tokenize = parts, tokenize_plainly

    def tokens(self, query: str, document: str) -> Tokens:
        texts = {"query": query, "document": document}
        runs = [
            self._tokenize(_PLACES.sub(lambda place: texts[place[1]], part))
            if isinstance(part, str)
            else [part]
            for part in self._parts
        ]
        return np.concatenate(runs, dtype=np.int32)


def template_parts(template: str, control_tokens: Mapping[str, int]) -> list[int | str]:
    spellings = sorted(control_tokens, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})", template)
    return [control_tokens.get(part, part) for part in parts if part]
