"""Writes a checkpoint as a GGUF of half floats, a tensor at a time, for llama.cpp to quantise."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from gguf import LlamaFileType
from gguf.utility import LocalTensor
from numpy.typing import NDArray
from tqdm import tqdm

from strata.errors import StartupError
from strata.llama.quantize import quantize
from strata.models.convert.bert import bert_tensors, write_bert
from strata.models.convert.config import (
    Bert,
    CannotConvertError,
    Config,
    llama3_rope_divisors,
    read_config,
    read_generation,
    write_config,
)
from strata.models.convert.safetensors import list_tensors, values_of
from strata.models.convert.tokenizer import write_tokenizer
from strata.models.names import safetensors_weights

log = logging.getLogger(__name__)

QUANTS = ("F16", "Q8_0", "Q4_K_M", "Q4_0")


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[np.float32]]

    @property
    def dtype(self) -> np.dtype[np.floating]:
        # llama.cpp adds these to rows of full floats.
        is_added = len(self.shape) == 1 or self.name.startswith(("position_embd", "token_types"))
        return np.dtype(np.float32 if is_added else np.float16)


def output_type(quant: str | None) -> LlamaFileType:
    if (name := (quant or "F16").upper()) not in QUANTS:
        raise StartupError(f"safetensors can be converted to {', '.join(QUANTS)}, not to {quant}")
    return LlamaFileType[f"MOSTLY_{name}"]


def convert(folder: Path, target: Path, file_type: LlamaFileType) -> None:
    """`target` appears whole or not at all."""
    try:
        config = read_config(folder)
        stored = _stored(folder)
        tensors = _plan_bert(stored, config) if isinstance(config, Bert) else _plan(stored, config)
        log.info("converting to %s, once", target)
        # The cache folder holds conversations too, and this may be what first makes it.
        target.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        target.parent.mkdir(exist_ok=True)
        with TemporaryDirectory(dir=target.parent) as scratch:
            unfinished = Path(scratch) / target.name
            with closing(gguf.GGUFWriter(unfinished, config.model_type)) as writer:
                writer.add_name(target.stem)
                if isinstance(config, Bert):
                    write_bert(writer, folder, config)
                else:
                    generation = read_generation(folder)
                    write_config(writer, config, generation)
                    write_tokenizer(writer, folder, config, generation)
                _write_tensors(writer, tensors)
            if file_type is not LlamaFileType.MOSTLY_F16:
                log.info("quantising")
                halves, unfinished = unfinished, unfinished.with_suffix(".quantised")
                quantize(halves, unfinished, file_type)
            unfinished.replace(target)
    except OSError as error:
        raise StartupError(f"cannot convert {folder} to {target}: {error}") from error


def _stored(folder: Path) -> dict[str, LocalTensor]:
    files = safetensors_weights([path.name for path in folder.iterdir()])
    if not files:
        raise CannotConvertError("model.safetensors, or one of its shards, is missing")
    return {name: t for file in files for name, t in list_tensors(folder / file).items()}


def _take(stored: dict[str, LocalTensor], name: str, shape: tuple[int, ...]) -> LocalTensor:
    tensor = stored.pop(name, None)
    if tensor is None or tensor.shape != shape:
        raise CannotConvertError(f"{name} is missing, or not of shape {shape}")
    return tensor


def _plan_bert(stored: dict[str, LocalTensor], config: Bert) -> list[_Tensor]:
    """Heads for other tasks are left behind. Old checkpoints name a norm's parts otherwise."""
    stored = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for name, tensor in stored.items()
    }
    words, positions, types, *rest = (
        _Tensor(target, shape, partial(values_of, _take(stored, source, shape)))
        for source, target, shape in bert_tensors(config)
    )

    def both() -> NDArray[np.float32]:
        return np.concatenate([words.read(), words.read() + types.read()[1] - types.read()[0]])

    doubled = _Tensor(words.name, (2 * config.vocab_size, config.hidden_size), both)
    return [doubled if config.has_second_ids else words, positions, types, *rest]


def _plan(stored: dict[str, LocalTensor], config: Config) -> list[_Tensor]:
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    rotary_heads = {"q_proj": config.num_attention_heads, "k_proj": config.kv_heads}
    tensors = []
    for source, shape in _shapes(config):
        tensor = _take(stored, source, shape)
        module, _, kind = source.rpartition(".")
        read = partial(_read, tensor, rotary_heads.get(module.rpartition(".")[2]))
        tensors.append(_Tensor(f"{gguf_names[module]}.{kind}", shape, read))
    for name in stored:
        # Tied output weights and RoPE's table are sometimes saved, though both are derived.
        if name != "lm_head.weight" and not name.endswith("rotary_emb.inv_freq"):
            raise CannotConvertError(f"{name} is no part of the Llama architecture")
    if config.rope.kind == "llama3":
        divisors = llama3_rope_divisors(config)
        tensors.append(_Tensor("rope_freqs.weight", divisors.shape, lambda: divisors))
    return tensors


def _shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The tensors that the architecture calls for, under Transformers' names."""
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    keys = config.kv_heads * config.head_size
    projections = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    yield "model.embed_tokens.weight", (config.vocab_size, width)
    for layer in (f"model.layers.{n}" for n in range(config.num_hidden_layers)):
        yield f"{layer}.input_layernorm.weight", (width,)
        yield f"{layer}.post_attention_layernorm.weight", (width,)
        for name, shape in projections.items():
            yield f"{layer}.{name}.weight", shape
            if config.mlp_bias if name.startswith("mlp") else config.attention_bias:
                yield f"{layer}.{name}.bias", shape[:1]
    yield "model.norm.weight", (width,)
    if not config.ties_embeddings:
        yield "lm_head.weight", (config.vocab_size, width)


def _read(tensor: LocalTensor, rotary_heads: int | None) -> NDArray[np.float32]:
    values = values_of(tensor)
    if rotary_heads is None:
        return values
    # Transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours.
    halves = values.reshape(rotary_heads, 2, -1, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)


def _write_tensors(writer: gguf.GGUFWriter, tensors: list[_Tensor]) -> None:
    writer.add_file_type(LlamaFileType.MOSTLY_F16)
    for tensor in tensors:
        size_bytes = prod(tensor.shape) * tensor.dtype.itemsize
        writer.add_tensor_info(tensor.name, tensor.shape, tensor.dtype, size_bytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tqdm(tensors, desc="converting", unit="tensor", leave=False, disable=None):
        values, limits = tensor.read(), np.finfo(tensor.dtype)
        if not np.abs(values).max() <= limits.max:
            raise CannotConvertError(f"{tensor.name} has values that F{limits.bits} cannot hold")
        writer.write_tensor_data(values.astype(tensor.dtype, copy=False))
