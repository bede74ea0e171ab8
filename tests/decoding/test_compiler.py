"""Token masks on real vocabularies, whose tokens span several parts of a grammar."""

import pytest

from strata.decoding.compiler import Compiler
from strata.decoding.marker_tokens import MarkerTokens
from strata.dialects import DIALECTS
from strata.dialects.grammar.answer import Allowed, Shape
from strata.dialects.grammar.size import MAX_PROPERTIES
from strata.llama import load_vocabulary
from tests.support.assets import vocabulary_path
from tests.support.sweeps import sweep


@pytest.mark.parametrize("name", sweep(["starcoder"], ["starcoder", "qwen35", "gemma-4"]))
def test_the_widest_object_allowed_has_a_mask_wherever_a_key_may_follow(name):
    markers = MarkerTokens(load_vocabulary(vocabulary_path(name)), DIALECTS["hermes"])
    schema = {"type": "object", "properties": {f"p{n}": {} for n in range(MAX_PROPERTIES)}}
    token_mask, _ = Compiler(markers).token_mask(Allowed(answer=Shape("wide", schema, strict=True)))
    for written, next in [("{", '"'), ('{"p0": 1', ","), ('{"p0": "a', '"'), ('{"p0": ["b', '"')]:
        [token] = markers.tokenize(next)
        assert token_mask.after(written).mask()[token]
