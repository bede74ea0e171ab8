"""From `tokenizer.json` to a GGUF vocabulary.

llama.cpp has its tokenizers built in, so the file's pipeline must be one of those. A near match
would load and then quietly give the model other tokens than it was trained on.
"""

from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType
from msgspec import Struct

from strata.models.convert.config import CannotConvertError, Config, Generation, read_json

Step = dict[str, Any]

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Whether whole words skip the merges, and the steps, by llama.cpp's name for them.
BYTE_LEVEL: dict[str, tuple[bool, list[Step]]] = {
    "gpt-2": (False, [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]),
    "smollm": (
        False,
        [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ],
    ),
    "llama-bpe": (
        True,
        [
            {"type": "Split", "pattern": {"Regex": LLAMA3_SPLIT}, "behavior": "Isolated"},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ],
    ),
}
UNKNOWN_PIPELINE = "its tokenizer splits text in a way that is not recognised"
END_ROLES = ("eos", "eot", "eom")
SPACE_MARK = "▁"
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
METASPACE = {"type": "Metaspace", "replacement": SPACE_MARK, "split": False}
# The ways to spell SentencePiece, each with whether it puts a space before the text.
SENTENCEPIECE: list[tuple[bool, list[Step]]] = [
    (True, [{"type": "Prepend", "prepend": SPACE_MARK}, MARK_SPACES]),
    (False, [MARK_SPACES]),
    (True, [METASPACE | {"prepend_scheme": "first"}]),
    (True, [METASPACE | {"prepend_scheme": "always"}]),
    (False, [METASPACE | {"prepend_scheme": "never"}]),
]


class _Added(Struct):
    id: int
    content: str
    special: bool = False


class _Bpe(Struct):
    type: str = "BPE"
    vocab: dict[str, int] | list[Any] = {}
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    ignore_merges: bool = False


class TokenizerFile(Struct):
    model: _Bpe
    added_tokens: list[_Added] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None

    def follows(self, expected: list[Step]) -> bool:
        steps = [
            *_flat(self.normalizer, "normalizers"),
            *_flat(self.pre_tokenizer, "pretokenizers"),
        ]
        return len(steps) == len(expected) and all(
            step | wanted == step for step, wanted in zip(steps, expected, strict=True)
        )

    def rows(self, texts: dict[int, str], size: int) -> tuple[list[str], list[TokenType]]:
        """Every token's text and type, given the spelling of the ordinary ones."""
        known = {token: (text, TokenType.NORMAL) for token, text in texts.items()}
        for added in self.added_tokens:
            kind = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
            known[added.id] = (added.content, kind)
        if max(known, default=size) >= size:
            raise CannotConvertError("its tokenizer does not fit its embeddings")
        # Embedding tables are often padded to a round size.
        rows = [known.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
        return [text for text, _ in rows], [kind for _, kind in rows]


def write_tokenizer(
    writer: gguf.GGUFWriter, folder: Path, config: Config, generation: Generation
) -> None:
    tokenizer = read_json(folder / "tokenizer.json", TokenizerFile)
    tokens, types = _tokens(tokenizer, config.vocab_size)
    if tokenizer.model.byte_fallback:
        _write_sentencepiece(writer, tokenizer, tokens)
    else:
        _write_byte_level(writer, tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    special = gguf.SpecialVocab(folder, n_vocab=config.vocab_size)
    # Left unsaid, llama.cpp would guess by the kind of tokenizer.
    special.add_special_token.setdefault("bos", False)
    # A GGUF has no list of end tokens, only roles at each of which llama.cpp ends a reply.
    ids = special.special_token_ids
    ends = [*_as_list(generation.eos_token_id), *_as_list(config.eos_token_id)]
    unnamed = [token for token in dict.fromkeys(ends) if token not in map(ids.get, END_ROLES)]
    free_roles = [role for role in END_ROLES if role not in ids]
    if len(unnamed) > len(free_roles):
        raise CannotConvertError(f"it has more than {len(END_ROLES)} end tokens")
    ids.update(zip(free_roles, unnamed, strict=False))
    special.add_to_gguf(writer, quiet=True)


def _tokens(tokenizer: TokenizerFile, size: int) -> tuple[list[str], list[TokenType]]:
    model = tokenizer.model
    if model.type != "BPE" or not isinstance(model.vocab, dict):
        raise CannotConvertError(f"its tokenizer is {model.type}, not BPE")
    tokens, types = tokenizer.rows({token: text for text, token in model.vocab.items()}, size)
    if model.byte_fallback:
        for text in (f"<0x{byte:02X}>" for byte in range(256)):
            if text not in model.vocab:
                raise CannotConvertError(f"its tokenizer has no {text}")
            if types[model.vocab[text]] is TokenType.NORMAL:
                types[model.vocab[text]] = TokenType.BYTE
    return tokens, types


def _write_byte_level(writer: gguf.GGUFWriter, tokenizer: TokenizerFile) -> None:
    for name, (ignore_merges, steps) in BYTE_LEVEL.items():
        if tokenizer.follows(steps) and tokenizer.model.ignore_merges == ignore_merges:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(name)
            writer.add_token_merges(_merges(tokenizer))
            return
    raise CannotConvertError(UNKNOWN_PIPELINE)


def _write_sentencepiece(
    writer: gguf.GGUFWriter, tokenizer: TokenizerFile, tokens: list[str]
) -> None:
    space_prefix = next((flag for flag, steps in SENTENCEPIECE if tokenizer.follows(steps)), None)
    if space_prefix is None:
        raise CannotConvertError(UNKNOWN_PIPELINE)
    # llama.cpp joins the pair that makes the best-scored token, so the order of merges is a score.
    merges = _merges(tokenizer)
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault(merge.replace(" ", ""), rank)
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(space_prefix)
    writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])


def _merges(tokenizer: TokenizerFile) -> list[str]:
    return [m if isinstance(m, str) else " ".join(m) for m in tokenizer.model.merges]


def _flat(step: Step | None, members: str) -> list[Step]:
    return [] if step is None else step.get(members, [step])


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
