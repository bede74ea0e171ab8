"""A request's newest text, as a call's arguments would quote it.

In JSON a file's line breaks and quotes are escaped, so a copy of it breaks off at every line unless
drafts can come from an escaped copy too.
"""

import json
from itertools import takewhile

from strata.dialects import Dialect
from strata.dialects.dialect import Inline
from strata.request import Conversation, Request
from strata.tokens import Tokens, Vocabulary

# It is only a help, and must not hold up a long first prompt.
MAX_CHARS = 100_000


def escaped_text(request: Request, dialect: Dialect, vocabulary: Vocabulary) -> Tokens:
    prompt, arguments, text = request.prompt, dialect.calls.arguments, ""
    escapes = isinstance(arguments, Inline) and not arguments.raw_quote
    if isinstance(prompt, Conversation) and escapes and prompt.tools:
        newest = takewhile(lambda m: m.role in ("user", "tool"), reversed(prompt.messages))
        quoted = (
            json.dumps(m.text[:MAX_CHARS], ensure_ascii=False) for m in newest if "\n" in m.text
        )
        text = " ".join(quoted)[:MAX_CHARS]
    return vocabulary.tokenize(text, mid_text=True)
