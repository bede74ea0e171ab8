"""A loaded model: its weights, its vocabulary and what kind of memory it has."""

from enum import Enum

from strata.errors import StartupError
from strata.llama.chain import ChainOptions
from strata.llama.files import files_of, fingerprint
from strata.llama.sampler import BAN_BIAS, Sampler, chain_options, recommended_options
from strata.llama.tokenizer import GgufVocabulary
from strata.llama.weights import Weights
from strata.request import Sampling
from strata.settings import Settings
from strata.tokens import Tokens

# Without fitting, nothing has checked that more would fit.
_UNFITTED_TOKENS = 65536


class MemoryKind(Enum):
    ATTENTION = "attention"
    SLIDING = "sliding window"
    HYBRID = "hybrid"
    RECURRENT = "recurrent"


class Model:
    def __init__(self, settings: Settings) -> None:
        self.weights = weights = Weights(settings)
        if not weights.is_causal:
            raise StartupError(f"cannot serve {settings.model}: it is not a causal language model")
        self.vocabulary = GgufVocabulary(settings.model)
        # Some models keep the template that knows tools beside a plain one.
        self.chat_template = weights.metadata(
            "tokenizer.chat_template.tool_use"
        ) or weights.metadata("tokenizer.chat_template")
        self.context_tokens = settings.ctx_size or min(
            weights.trained_tokens or _UNFITTED_TOKENS, _UNFITTED_TOKENS
        )
        self.memory_kind = _memory_kind(weights)
        self.fingerprint = fingerprint([*files_of(settings.model), *(p for p, _ in settings.lora)])
        self._recommended = recommended_options(weights.metadata)

    def sampling_options(self, sampling: Sampling) -> ChainOptions:
        return chain_options(sampling, self._recommended, self.context_tokens)

    def sampler(self, sampling: Sampling, prompt: Tokens) -> Sampler:
        banned = [*self.vocabulary.suppressed_tokens]
        if sampling.ignore_eos:
            banned += self.vocabulary.end_tokens
        biases = sampling.logit_bias | dict.fromkeys(banned, BAN_BIAS)
        return Sampler(self.vocabulary.tokenizer, self.sampling_options(sampling), biases, prompt)

    def close(self) -> None:
        """Free the weights, once the engine is closed. The vocabulary stays usable."""
        self.weights.close()


def _memory_kind(weights: Weights) -> MemoryKind:
    if weights.is_recurrent:
        return MemoryKind.RECURRENT
    if weights.is_hybrid:
        return MemoryKind.HYBRID
    return MemoryKind.SLIDING if weights.window_tokens else MemoryKind.ATTENTION
