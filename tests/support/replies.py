"""Runs turns without a model, on a vocabulary of bytes and whichever whole tokens a test names."""

import json
import random
import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from strata.decoding import DecoderFactory, Sampled
from strata.dialects import DIALECTS
from strata.events import CallDelta, CallEnd, CallStart, ReasoningDelta, TextDelta
from strata.request import Conversation, Request
from strata.settings import Settings
from strata.tokens import Step

END = 256


def each_dialect(test=lambda dialect: True):
    chosen = [dialect for dialect in DIALECTS.values() if test(dialect)]
    return pytest.mark.parametrize("dialect", chosen, ids=lambda dialect: dialect.name)


def every_logprob(choice):
    """A chat choice's entries for all the tokens of its reply, in their order."""
    entries = [entry for listed in choice["logprobs"].values() for entry in listed or ()]
    return sorted(entries, key=lambda entry: entry["index"])


class ByteVocabulary:
    fingerprint, bos_text, eos_text, leading_token = b"bytes", "", "<|eos|>", None
    end_tokens = frozenset({END})
    longest_token_bytes = 200

    def __init__(self, specials=()):
        self.pieces = [bytes([byte]) for byte in range(256)]
        self.control_tokens = {self.eos_text: self.add(self.eos_text.encode())}
        self.user_defined_tokens = {text: self.add(text.encode()) for text in specials}
        self._specials = self.control_tokens | self.user_defined_tokens
        longest_first = sorted(self._specials, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first))})").split

    @property
    def size(self):
        return len(self.pieces)

    def add(self, piece):
        self.pieces.append(piece)
        return len(self.pieces) - 1

    def piece(self, token):
        return self.pieces[token]

    def tokenize(self, text, *, mid_text=False):
        runs = [
            [self._specials[r]] if r in self._specials else r.encode() for r in self._split(text)
        ]
        return np.array([token for run in runs for token in run], np.int32)


class Script:
    """A sampler that says its tokens and then the end token. Under a mask, it picks by `prefer`."""

    def __init__(self, tokens, prefer=b""):
        self._tokens, self._prefer = deque(tokens), [END, *prefer]

    def sample(self, logits, allowed=None):
        if allowed is None:
            return self._tokens.popleft() if self._tokens else END
        return next((token for token in self._prefer if allowed[token]), int(allowed.argmax()))

    def accept(self, token):
        pass


class Noise(Script):
    """Wants to end the turn, and under a mask takes any letter, digit or needed token."""

    def __init__(self, seed):
        super().__init__(())
        self._rng = random.Random(seed)

    def sample(self, logits, allowed=None):
        if allowed is None:
            return END
        tokens = np.flatnonzero(allowed).tolist()
        plain = [token for token in tokens if token < 128 and chr(token).isalnum()]
        return self._rng.choice(plain if len(plain) > 40 and self._rng.random() < 0.8 else tokens)


@dataclass
class Outcome:
    sampled: Sampled
    events: list
    steps: list[Step]
    # Everything that the reply's tokens spell.
    written: str

    @property
    def text(self):
        return "".join(self.sampled.texts)

    @property
    def calls(self):
        return [(call.name, json.loads(call.arguments)) for call in self.sampled.calls]

    @property
    def blocks(self):
        """The events with neighbouring deltas joined and ids left out."""
        blocks = []
        for event in self.events:
            if isinstance(event, CallStart | CallEnd):
                blocks.append((type(event), event.index, getattr(event, "name", "")))
            elif isinstance(event, ReasoningDelta | TextDelta | CallDelta):
                text = event.arguments if isinstance(event, CallDelta) else event.text
                assert text and text.encode().decode() == text
                if blocks and blocks[-1][0] is type(event):
                    text = blocks.pop()[1] + text
                blocks.append((type(event), text))
        return blocks

    @property
    def live_ends(self):
        """How many of the reply's tokens come before each."""
        ends, position = [], 0
        for step in self.steps:
            if step.checkpoint_after is not None:
                ends.append(position + step.checkpoint_after)
            position += len(step.tokens)
        return ends


class Speaker:
    """With `marker_tokens`, each marker is a token of its own, as in the family's real models."""

    def __init__(self, dialect, *, marker_tokens=True, opening="", **settings):
        self.dialect, self.opening = dialect, opening
        self.vocabulary = ByteVocabulary(dialect.markers if marker_tokens else ())
        self._factory = DecoderFactory(self.vocabulary, dialect, Settings(model=Path(), **settings))

    def tokens(self, text):
        return self.vocabulary.tokenize(text).tolist()

    def cut(self, data, rng):
        """Tokens that spell the bytes, cut at random. Only for requests that need no grammar."""
        longest, tokens, at = rng.choice((1, 3, 12, 200)), [], 0
        while at < len(data):
            length = rng.randint(1, longest)
            tokens.append(self.vocabulary.add(data[at : at + length]))
            at += length
        return tokens

    def turn(self, sampler, emit, tools=(), *, opening=None, max_tokens=50_000, **request):
        return self._factory.create(
            Request(**{"prompt": Conversation(())} | request),
            tools=tools,
            opening=self.opening if opening is None else opening,
            max_tokens=max_tokens,
            sampler=sampler,
            emit=emit,
        )

    def say(self, script, tools=(), **options):
        """`script` is text, tokens or a sampler."""
        script = self.tokens(script) if isinstance(script, str) else script
        sampler = Script(script) if isinstance(script, list) else script
        events, steps = [], []
        turn = self.turn(sampler, events.append, tools, **options)
        logits = np.linspace(0, 1, min(self.vocabulary.size, 512), dtype=np.float32)
        while (step := turn.advance(logits)).tokens:
            steps.append(step)
        sampled = turn.finish()
        written = b"".join(map(self.vocabulary.piece, sampled.ids[: sampled.body_tokens]))
        return Outcome(sampled, events, steps, written.decode(errors="replace"))
