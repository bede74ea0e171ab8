"""Tiny random checkpoints, and what Transformers would compute from them."""

import json
import struct
from functools import cache

import numpy as np
from gguf import GGUFReader, GGUFValueType, TokenType

from tests.support.assets import vocabulary_path
from tests.support.scripted_model import Vocabulary

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 4008,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_theta": 1000.0,
    "rms_norm_eps": 1e-5,
}
SMOLLM3_CHANGES = {
    "model_type": "smollm3",
    "architectures": ["SmolLM3ForCausalLM"],
    "num_hidden_layers": 5,
    "no_rope_layers": [1, 1, 1, 0, 1],
    "tie_word_embeddings": True,
}


def random_weights(config):
    """Multiples of 1/256 below one, which every stored type holds exactly."""
    rng = np.random.default_rng(0)

    def values(*shape):
        return (rng.integers(-64, 64, shape) / 256).astype(np.float32)

    weights = {"model.embed_tokens.weight": values(config["vocab_size"], 64)}
    if not config.get("tie_word_embeddings"):
        weights["lm_head.weight"] = values(config["vocab_size"], 64)
    weights["model.norm.weight"] = values(64) + 0.75
    shapes = {
        "self_attn.q_proj": (128, 64),
        "self_attn.k_proj": (64, 64),
        "self_attn.v_proj": (64, 64),
        "self_attn.o_proj": (64, 128),
        "mlp.gate_proj": (96, 64),
        "mlp.up_proj": (96, 64),
        "mlp.down_proj": (64, 96),
    }
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        weights[f"{at}.input_layernorm.weight"] = values(64) + 0.75
        weights[f"{at}.post_attention_layernorm.weight"] = values(64) + 0.75
        for name, shape in shapes.items():
            weights[f"{at}.{name}.weight"] = values(*shape)
            if config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                weights[f"{at}.{name}.bias"] = values(shape[0])
    return weights


def save_safetensors(path, weights, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        if dtype == "BF16":
            stored = (values.view(np.uint32) >> 16).astype("<u2")
        else:
            stored = values.astype({"F32": "<f4", "F16": "<f2", "I8": "i1"}[dtype])
        offsets = [len(data), len(data) + stored.nbytes]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@cache
def tokenizer_fields(name):
    """Those of one of llama.cpp's vocabularies, over which `GGUFReader` takes up to 20 seconds."""

    def value(kind):
        if kind == GGUFValueType.STRING:
            return file.read(value(GGUFValueType.UINT64)).decode()
        if kind == GGUFValueType.ARRAY:
            inner, count = struct.unpack("<IQ", file.read(12))
            return [value(inner) for _ in range(count)]
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return struct.unpack(dtype.char, file.read(dtype.itemsize))[0]

    with vocabulary_path(name).open("rb") as file:
        (count,) = struct.unpack("<16xQ", file.read(24))
        pairs = [
            (value(GGUFValueType.STRING), value(value(GGUFValueType.UINT32))) for _ in range(count)
        ]
    return {key.removeprefix("tokenizer.ggml."): field for key, field in pairs}


@cache
def tokenizer_files(size):
    """StarCoder's first tokens, in the files and with the pipeline of a SmolLM2."""
    fields = tokenizer_fields("starcoder")
    tokens = [fields["tokens"][0], "<|im_start|>", "<|im_end|>", *fields["tokens"][3:]]
    vocab = Vocabulary(tokens, fields["token_type"], fields["merges"]).reduced(size, "")
    ids = {text: token for token, text in enumerate(vocab.tokens)}
    steps = [
        {"type": "Digits", "individual_digits": True},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
    ]
    tokenizer = {
        "model": {"type": "BPE", "vocab": ids, "merges": vocab.merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "added_tokens": [
            {"id": token, "content": text, "special": True}
            for text, token in ids.items()
            if vocab.types[token] == TokenType.CONTROL
        ],
    }
    config = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    return {"tokenizer.json": json.dumps(tokenizer), "tokenizer_config.json": json.dumps(config)}


def save_checkpoint(folder, config, weights, dtype="BF16", shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    # As in real models, the embeddings have some rows that no token has.
    for name, text in tokenizer_files(config["vocab_size"] - 8).items():
        (folder / name).write_text(text)
    for shard in range(shards):
        part = f"-{shard + 1:05}-of-{shards:05}" if shards > 1 else ""
        share = dict(list(weights.items())[shard::shards])
        save_safetensors(folder / f"model{part}.safetensors", share, dtype)
    return folder


def frequencies(config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    plain = rope.get("rope_theta", config["rope_theta"]) ** -(np.arange(16) / 16)
    if rope.get("rope_type") != "llama3":
        return plain / rope.get("factor", 1)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    return plain * np.interp(turns, [low, high], [1 / rope["factor"], 1])


def reference_logits(config, weights, tokens):
    """The logits after the last token."""
    angles = np.outer(np.arange(len(tokens)), frequencies(config))
    cos, sin = np.tile(np.cos(angles), 2), np.tile(np.sin(angles), 2)
    future = np.triu(np.full((len(tokens), len(tokens)), -np.inf), 1)

    def norm(x, name):
        mean_square = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(x, name):
        split = linear(x, name).reshape(len(tokens), -1, 32).swapaxes(0, 1)
        return np.repeat(split, 4 // len(split), axis=0)

    def rotated(x):
        return x * cos + np.concatenate([-x[..., 16:], x[..., :16]], -1) * sin

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (heads(h, f"{at}.self_attn.{part}_proj") for part in "qkv")
        if config["model_type"] != "smollm3" or layer % 4 != 3:
            q, k = rotated(q), rotated(k)
        scores = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(32) + future)
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1)
        x = x + linear(mixed.reshape(len(tokens), -1), f"{at}.self_attn.o_proj")
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = linear(h, f"{at}.mlp.gate_proj"), linear(h, f"{at}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{at}.mlp.down_proj")
    output = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    return output @ norm(x[-1], "model.norm")
