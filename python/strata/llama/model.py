"""A loaded model: its weights, its vocabulary and what kind of memory it has."""

from enum import Enum
from hashlib import blake2b
from pathlib import Path

from strata.errors import StartupError
from strata.llama.binding import Weights
from strata.llama.sampler import Sampler, chain_options, recommended_options
from strata.llama.tokenizer import GgufVocabulary
from strata.request import Sampling
from strata.settings import Settings
from strata.tokens import Vocabulary

DEFAULT_CONTEXT_LIMIT = 65536
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class MemoryKind(Enum):
    ATTENTION = "attention"
    SLIDING = "sliding window"
    HYBRID = "hybrid"
    RECURRENT = "recurrent"


class Model:
    def __init__(self, settings: Settings) -> None:
        self.weights = weights = Weights(settings.model, settings.n_gpu_layers)
        if not weights.is_causal:
            raise StartupError(f"cannot serve {settings.model}: it is not a causal language model")
        vocabulary = GgufVocabulary(settings.model)
        self.vocabulary: Vocabulary = vocabulary
        self.architecture = weights.metadata("general.architecture") or ""
        # Some models keep the template that knows tools beside a plain one.
        self.chat_template = weights.metadata(
            "tokenizer.chat_template.tool_use"
        ) or weights.metadata("tokenizer.chat_template")
        self.context_tokens = settings.ctx_size or min(
            weights.trained_tokens or DEFAULT_CONTEXT_LIMIT, DEFAULT_CONTEXT_LIMIT
        )
        self.memory_kind = _memory_kind(weights)
        self.fingerprint = _fingerprint(settings.model)
        self._suppressed_tokens = vocabulary.suppressed_tokens
        self._recommended = recommended_options(weights.metadata)

    def sampler(self, sampling: Sampling) -> Sampler:
        options = chain_options(sampling, self._recommended, self.context_tokens)
        return Sampler(self.vocabulary.size, options, sampling.logit_bias, self._suppressed_tokens)

    def close(self) -> None:
        """Free the weights, once the engine is closed. The vocabulary stays usable."""
        self.weights.close()


def _memory_kind(weights: Weights) -> MemoryKind:
    if weights.is_recurrent:
        return MemoryKind.RECURRENT
    if weights.is_hybrid:
        return MemoryKind.HYBRID
    return MemoryKind.SLIDING if weights.window_tokens else MemoryKind.ATTENTION


def _fingerprint(path: Path) -> bytes:
    """Size, time and samples from all over the file: hashing gigabytes would hold up the start."""
    status = path.stat()
    digest = blake2b(f"{status.st_size} {status.st_mtime_ns}".encode(), digest_size=16)
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(status.st_size * index // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
