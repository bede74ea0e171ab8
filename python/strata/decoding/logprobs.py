"""Log-probabilities under the model's raw distribution, before any sampler or constraint."""

import numpy as np

from strata.events import Logprob, TokenLogprobs
from strata.tokens import Logits, Vocabulary

# JSON has no minus infinity. This is what OpenAI reports in its place.
_FLOOR = -9999.0


def token_logprobs(logits: Logits, token: int, top: int, vocabulary: Vocabulary) -> TokenLogprobs:
    peak = float(logits.max())
    total = peak + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))

    def entry(token: int) -> Logprob:
        logprob = float(logits[token]) - total
        return Logprob(token, vocabulary.piece(token), logprob if logprob > _FLOOR else _FLOOR)

    top = min(top, len(logits))
    best = np.argpartition(logits, -top)[-top:].tolist() if top else []
    alternatives = sorted(map(entry, best), key=lambda entry: (-entry.logprob, entry.token))
    return TokenLogprobs(entry(token), tuple(alternatives))
