"""A prompt for filling in code, laid out as llama-server does. Its text is never a control token.

    [repo]myproject [sep]name text ... [sep]filename [pre]prefix line [suf]suffix [mid]
                                      ^                          ^
A later prompt branches off at the marks: with another file, and at each keystroke in the line.
"""

from strata.errors import InvalidRequestError
from strata.llama.tokenizer import GgufVocabulary
from strata.request import Gap, RawPrompt
from strata.system.pacing import pace

# Between files, for a model that has no token for that.
_SEPARATOR = "\n\n--- snippet ---\n\n"
# What files must leave for the reply, in a context that is large enough.
_REPLY_TOKENS = 512


def infill_prompt(
    gap: Gap, vocabulary: GgufVocabulary, context_tokens: int, suffix_first: bool
) -> tuple[RawPrompt, int]:
    """Also says how many of the oldest snippets had no room."""
    marker = vocabulary.tokenizer.infill_markers()
    if missing := [name for name in ("pre", "suf", "mid") if not marker[name]]:
        raise InvalidRequestError(
            f"this model cannot infill: it has no FIM_{missing[0].upper()} token"
        )

    def plain(text: str, *, mid_text: bool = False) -> list[int]:
        pace(len(text))
        return list(vocabulary.tokenize_plainly(text, mid_text=mid_text).tolist())

    def heading(name: str) -> list[int]:
        return marker["sep"] and marker["sep"] + plain(f"{name}\n")

    start = [] if vocabulary.leading_token is None else [vocabulary.leading_token]
    start += marker["rep"] and marker["rep"] + plain("myproject\n")
    prefix, suffix = marker["pre"] + plain(gap.prefix), marker["suf"] + plain(gap.suffix)
    settled = heading("filename") + (suffix + prefix if suffix_first else prefix)
    rest = plain(gap.line, mid_text=True) + ([] if suffix_first else suffix) + marker["mid"]
    room = context_tokens - min(_REPLY_TOKENS, context_tokens // 8) - len(start + settled + rest)
    kept: list[list[int]] = []
    for snippet in reversed(gap.snippets):
        ids = (heading(snippet.filename) or plain(_SEPARATOR)) + plain(snippet.text)
        if (room := room - len(ids)) < 0:
            break
        kept.append(ids)
    start += [id for ids in reversed(kept) for id in ids]
    marks = len(start), len(start) + len(settled)
    return RawPrompt((*start, *settled, *rest), marks), len(gap.snippets) - len(kept)
