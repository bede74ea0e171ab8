"""Decides what the model sees: a conversation and the frontier records become token ids.

Thread: any; a request's prompt is built on a worker.
May import: template and all below it, but never the engine or llama.
"""

from strata.prompt.answer import answer_note
from strata.prompt.assembly import PromptInputs
from strata.prompt.builder import Prompt, PromptBuilder
from strata.prompt.frontier import Frontier

__all__ = [
    "Frontier",
    "Prompt",
    "PromptBuilder",
    "PromptInputs",
    "answer_note",
]
