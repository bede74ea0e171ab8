"""A checkpoint's `config.json`, and what llama.cpp needs to know of it."""

from pathlib import Path
from typing import Any, TypeVar

import gguf
import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from strata.errors import StartupError

T = TypeVar("T")

# By `model_type`, which is llama.cpp's name for them too.
ARCHITECTURES = {
    "llama": ["LlamaForCausalLM"],
    "smollm3": ["SmolLM3ForCausalLM"],
    "bert": ["BertModel", "BertForMaskedLM", "BertForSequenceClassification"],
}
# SmolLM3 is Llama without RoPE in every so many layers. llama.cpp has the number built in.
NO_ROPE_INTERVAL = 4


class CannotConvertError(StartupError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"cannot convert this model: {reason}; "
            "use a GGUF of it, or make one with llama.cpp's convert_hf_to_gguf.py"
        )


class Rope(Struct, frozen=True):
    rope_type: str | None = None
    # The older spelling of `rope_type`.
    type: str = "default"
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    partial_rotary_factor: float = 1.0

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class Dimensions(Struct, frozen=True):
    """What every architecture's `config.json` must have."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int


class Config(Dimensions, frozen=True):
    """The defaults are those of Transformers."""

    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool | None = None
    rope_theta: float | None = None
    # SmolLM3's. In the list, 1 stands for a layer with RoPE.
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: int = NO_ROPE_INTERVAL
    use_sliding_window: bool = False
    rope_interleaved: bool = False
    # Transformers 5 renamed the first to the second, and moved `rope_theta` into it.
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    quantization_config: dict[str, Any] | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_parameters or self.rope_scaling or Rope()

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta or (2e6 if self.is_smollm3 else 1e4)

    @property
    def is_smollm3(self) -> bool:
        return self.model_type == "smollm3"

    @property
    def ties_embeddings(self) -> bool:
        return self.is_smollm3 if self.tie_word_embeddings is None else self.tie_word_embeddings


class Bert(Dimensions, frozen=True):
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    architectures: list[str] | None = None

    @property
    def is_reranker(self) -> bool:
        return self.architectures == ["BertForSequenceClassification"]

    @property
    def has_second_ids(self) -> bool:
        return self.is_reranker and self.type_vocab_size > 1


class Generation(Struct, frozen=True):
    """`generation_config.json`."""

    eos_token_id: int | list[int] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None


class _Identity(Struct):
    model_type: str = "unknown"
    architectures: list[str] | None = None


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except FileNotFoundError as error:
        raise CannotConvertError(f"it has no {path.name}") from error
    except msgspec.DecodeError as error:
        raise CannotConvertError(f"{path.name}: {error}") from error


def read_config(folder: Path) -> Config | Bert:
    identity = read_json(folder / "config.json", _Identity)
    expected = ARCHITECTURES.get(identity.model_type)
    if expected is None or not set(identity.architectures or ()) <= set(expected):
        name = (identity.architectures or [identity.model_type])[0]
        raise CannotConvertError(f"it is {name}, and Strata converts only Llama, SmolLM3 and BERT")
    if identity.model_type == "bert":
        bert = read_json(folder / "config.json", Bert)
        if not bert.hidden_act.startswith("gelu") or bert.position_embedding_type != "absolute":
            raise CannotConvertError("it is a BERT without GELU, or with relative positions")
        return bert
    config = read_json(folder / "config.json", Config)
    if config.quantization_config:
        raise CannotConvertError("its weights are already quantised")
    if config.hidden_act != "silu":
        raise CannotConvertError(f"its activation is {config.hidden_act}")
    if config.rope.kind not in ("default", "linear", "llama3"):
        raise CannotConvertError(f"its RoPE scaling is {config.rope.kind}")
    if config.rope_interleaved or config.rope.partial_rotary_factor != 1:
        raise CannotConvertError("its RoPE is interleaved or partial")
    if config.is_smollm3:
        _check_smollm3(config)
    return config


def _check_smollm3(config: Config) -> None:
    """Refuse what llama.cpp's SmolLM3 would load and then compute otherwise."""

    def with_rope(interval: int) -> list[int]:
        return [int(n % interval != 0) for n in range(1, config.num_hidden_layers + 1)]

    layers = config.no_rope_layers or with_rope(max(config.no_rope_layer_interval, 1))
    if layers != with_rope(NO_ROPE_INTERVAL):
        raise CannotConvertError("the layers without RoPE are not every fourth")
    if config.use_sliding_window or config.mlp_bias or config.attention_bias:
        raise CannotConvertError("it is a SmolLM3 with a sliding window or with biases")
    if config.rope.kind == "llama3":
        raise CannotConvertError("it is a SmolLM3 with Llama 3's RoPE scaling")


def read_generation(folder: Path) -> Generation:
    path = folder / "generation_config.json"
    return read_json(path, Generation) if path.exists() else Generation()


def write_dimensions(writer: gguf.GGUFWriter, config: Dimensions) -> None:
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)


def write_config(writer: gguf.GGUFWriter, config: Config, generation: Generation) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    write_dimensions(writer, config)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    if config.rope.kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope.factor)
    if generation.temperature is not None:
        writer.add_sampling_temp(generation.temperature)
    if generation.top_k is not None:
        writer.add_sampling_top_k(generation.top_k)
    if generation.top_p is not None:
        writer.add_sampling_top_p(generation.top_p)


def llama3_rope_divisors(config: Config) -> NDArray[np.float32]:
    """Llama 3.1 slows its long waves by `factor`, keeps its short ones, and blends the rest."""
    rope = config.rope
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    turns = rope.original_max_position_embeddings / (2 * np.pi * config.rope_base**exponents)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    kept = np.clip(kept, 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope.factor), dtype=np.float32)
