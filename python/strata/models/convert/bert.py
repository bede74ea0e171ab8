"""BERT, as a sentence embedder or as a cross-encoder that gives one score.

A cross-encoder was trained to tell the document from the query by a token type, and llama.cpp gives
every token the first type. So each token gets a second id, whose row makes up the difference.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
from gguf import PoolingType
from msgspec import Struct

from strata.llama.files import SECOND_IDS_KEY
from strata.models.convert.config import Bert, CannotConvertError, read_json, write_dimensions
from strata.models.convert.tokenizer import SPACE_MARK, UNKNOWN_PIPELINE, TokenizerFile

# By sentence-transformers' older switches, and by its `pooling_mode`.
_POOLINGS = {
    **dict.fromkeys(("pooling_mode_mean_tokens", "mean"), PoolingType.MEAN),
    **dict.fromkeys(("pooling_mode_cls_token", "cls"), PoolingType.CLS),
    **dict.fromkeys(("pooling_mode_lasttoken", "lasttoken"), PoolingType.LAST),
}
_PIPELINE: list[dict[str, Any]] = [
    {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True},
    {"type": "BertPreTokenizer"},
]
_ROLES = {"bos": "[CLS]", "seperator": "[SEP]", "unknown": "[UNK]"}


class _Module(Struct):
    type: str
    path: str


def write_bert(writer: gguf.GGUFWriter, folder: Path, config: Bert) -> None:
    writer.add_context_length(config.max_position_embeddings)
    write_dimensions(writer, config)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_pooling_type(PoolingType.RANK if config.is_reranker else _pooling(folder))
    writer.add_token_type_count(config.type_vocab_size)
    if config.has_second_ids:
        writer.add_uint32(SECOND_IDS_KEY, config.vocab_size)
    _write_word_pieces(writer, read_json(folder / "tokenizer.json", TokenizerFile), config)


def pooling_configs(folder: Path) -> list[Path]:
    modules = (module for module in _modules(folder) if module.type.endswith(".Pooling"))
    return [folder / module.path / "config.json" for module in modules]


def _modules(folder: Path) -> list[_Module]:
    listing = folder / "modules.json"
    return read_json(listing, list[_Module]) if listing.exists() else []


def _pooling(folder: Path) -> PoolingType:
    """The mean, as in sentence-transformers, for a model that does not say."""
    modes = ["mean"]
    for module in _modules(folder):
        if module.type.endswith(".Pooling"):
            given = read_json(folder / module.path / "config.json", dict[str, Any])
            modes = [key for key in given if key.startswith("pooling_mode_") and given[key]]
            modes = modes or [str(given.get("pooling_mode"))]
        elif not module.type.endswith((".Transformer", ".Normalize")):
            raise CannotConvertError(f"its embeddings pass through {module.type}")
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        raise CannotConvertError(f"its pooling is {' and '.join(modes)}")
    return _POOLINGS[modes[0]]


def _write_word_pieces(writer: gguf.GGUFWriter, tokenizer: TokenizerFile, config: Bert) -> None:
    ids, normalizer = tokenizer.model.vocab, tokenizer.normalizer or {}
    is_known = tokenizer.model.type == "WordPiece" and tokenizer.follows(_PIPELINE)
    if not is_known or not isinstance(ids, dict) or not ids.keys() >= set(_ROLES.values()):
        raise CannotConvertError(UNKNOWN_PIPELINE)
    # llama.cpp marks the pieces that start a word, where BERT marks the others.
    spelt = {id: t[2:] if t.startswith("##") else SPACE_MARK + t for t, id in ids.items()}
    tokens, types = tokenizer.rows(spelt, config.vocab_size * (1 + config.has_second_ids))
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    for role, text in _ROLES.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", ids[text])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)
    lowers, strips = bool(normalizer.get("lowercase")), normalizer.get("strip_accents")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowers)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", lowers if strips is None else strips)


def bert_tensors(config: Bert) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each with Transformers' name, llama.cpp's, and its shape."""
    width, inner = config.hidden_size, config.intermediate_size
    for source, target, rows in (
        ("word", "token_embd", config.vocab_size),
        ("position", "position_embd", config.max_position_embeddings),
        ("token_type", "token_types", config.type_vocab_size),
    ):
        yield f"embeddings.{source}_embeddings.weight", f"{target}.weight", (rows, width)
    modules: list[tuple[str, str, tuple[int, ...]]] = [
        ("embeddings.LayerNorm", "token_embd_norm", (width,))
    ]
    for n in range(config.num_hidden_layers):
        modules += [
            (f"encoder.layer.{n}.{source}", f"blk.{n}.{target}", shape)
            for source, target, shape in (
                ("attention.self.query", "attn_q", (width, width)),
                ("attention.self.key", "attn_k", (width, width)),
                ("attention.self.value", "attn_v", (width, width)),
                ("attention.output.dense", "attn_output", (width, width)),
                ("attention.output.LayerNorm", "attn_output_norm", (width,)),
                ("intermediate.dense", "ffn_up", (inner, width)),
                ("output.dense", "ffn_down", (width, inner)),
                ("output.LayerNorm", "layer_output_norm", (width,)),
            )
        ]
    if config.is_reranker:
        modules += [
            ("pooler.dense", "cls", (width, width)),
            ("classifier", "cls.output", (1, width)),
        ]
    for source, target, shape in modules:
        yield f"{source}.weight", f"{target}.weight", shape
        yield f"{source}.bias", f"{target}.bias", shape[:1]
