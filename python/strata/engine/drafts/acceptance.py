"""What to expect of the draft head, before it has been run for a pass."""

from collections.abc import Sequence

from strata.tokens import Tokens

# A step's cost, in plain passes, until it has been timed; and always for a request with a seed.
TYPICAL_STEP_COST = 0.1
_GUESS, _GUESS_TRIALS = 0.8, 2
# Thinking and code follow each other within a reply, so the rate is a recent one.
_KEPT = 1 - 1 / 6
# A silent head guesses one token so often, or a poor rate could never rise again.
_PROBE_TOKENS = 8
_HOPELESS_STEP_COST = 0.4


class HeadAcceptance:
    """How often the head has lately been right in one reply."""

    def __init__(self) -> None:
        self._hits = self._trials = 0.0
        self._expected: Sequence[int] = ()
        self._asked_at = 0
        self._was_right = False

    def chances(self, depth: int) -> list[float]:
        rate = (self._hits + _GUESS * _GUESS_TRIALS) / (self._trials + _GUESS_TRIALS)
        return [rate**count for count in range(1, depth + 1)]

    def wants_probe(self, tokens: Tokens, step_cost: float) -> bool:
        """At once after a hit; but seldom where even a head that is right would hardly pay."""
        if step_cost >= _HOPELESS_STEP_COST:
            return len(tokens) - self._asked_at >= 100 * step_cost
        return self._was_right or len(tokens) - self._asked_at >= max(_PROBE_TOKENS, 50 * step_cost)

    def expect(self, tokens: Tokens, draft: Sequence[int]) -> None:
        self._expected, self._asked_at = draft, len(tokens)

    def learn(self, tokens: Tokens) -> None:
        """From the tokens that were sampled, also where the draft was not evaluated."""
        sampled = tokens[self._asked_at : self._asked_at + len(self._expected)].tolist()
        for guess, token in zip(self._expected, sampled, strict=False):
            self._hits = self._hits * _KEPT + (guess == token)
            self._trials = self._trials * _KEPT + 1
            self._was_right = guess == token
            if guess != token:
                break
        self._expected = ()
