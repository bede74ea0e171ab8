"""A reranker's input: a query and a document, whose text never becomes a control token."""

import re

import numpy as np

from strata.llama.tokenizer import GgufVocabulary
from strata.tokens import Tokens

_PLACES = re.compile(r"\{(query|document)\}")


class PairFormat:
    """`template` is the model's own, if it has one. `offset` is added to the document's ids."""

    def __init__(self, vocabulary: GgufVocabulary, template: str | None, offset: int = 0) -> None:
        self._vocabulary, self._offset = vocabulary, offset
        before, between, after = vocabulary.tokenizer.pair_frame()
        self._first: list[int | str] = [*before, "{query}", *between]
        self._second: list[int | str] = ["{document}", *after]
        if template:
            control = vocabulary.control_tokens
            spellings = "|".join(map(re.escape, sorted(control, key=len, reverse=True)))
            parts = re.split(f"({spellings or '(?!)'})", template)
            self._first, self._second = [control.get(part, part) for part in parts if part], []

    def tokens(self, query: str, document: str) -> Tokens:
        texts = {"query": query, "document": document}

        def ids(part: int | str) -> Tokens:
            if isinstance(part, int):
                return np.array([part], np.int32)
            return self._vocabulary.tokenize_plainly(_PLACES.sub(lambda at: texts[at[1]], part))

        second = (ids(part) + self._offset for part in self._second)
        return np.concatenate([*map(ids, self._first), *second])
