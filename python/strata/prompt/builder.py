"""From a conversation to the token ids that the model sees, and from its reply to a frontier.

The ids depend on the request, the settings and the records: never on which state is cached.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

import msgspec
import numpy as np

from strata.decoding import Sampled
from strata.dialects.dialect import thinking_is_open
from strata.errors import InvalidRequestError
from strata.images.ids import ImageSource
from strata.prompt.assembly import Assembled, Assembly, PromptInputs
from strata.prompt.frontier import Frontier, Payload, digest, read_ahead_id, turn_digest
from strata.prompt.history import History, Resolver
from strata.prompt.normalise import normalise
from strata.prompt.overflow import refuse_messages, refuse_text
from strata.prompt.tools import document_name, listing_key, stored_tools, tool_digest
from strata.request import Conversation, Message, RawPrompt, Tool
from strata.template.format import Frame, ThinkingState
from strata.tokens import Tokens


@dataclass(frozen=True, slots=True)
class Prompt:
    scope: bytes
    ids: Assembled
    # How the last assistant turn was recognised.
    match: str
    history: History
    frame: Frame
    # Every tool that may be called, and the digests of those that the prompt lists.
    tools: Sequence[Tool]
    tool_digests: dict[str, bytes]
    tools_key: str
    # The start of the reply, as the client gave it.
    prefill: Message | None
    image_source: ImageSource | None


class PromptBuilder:
    """Safe to use from any thread."""

    def __init__(self, inputs: PromptInputs, use_frontiers: bool) -> None:
        self._inputs = inputs
        self._records, self._format = inputs.records, inputs.format
        self._use_frontiers = use_frontiers
        self.max_prompt_tokens = inputs.max_prompt_tokens

    def build(
        self,
        conversation: Conversation,
        scope: bytes,
        note: str = "",
        image_source: ImageSource | None = None,
    ) -> Prompt:
        """`note` is text of Strata's own for the prompt's end. It is no part of the history."""
        messages = normalise(conversation.messages)
        refuse_messages(messages, self._format.tokenizer, self.max_prompt_tokens)
        records = self._records if self._use_frontiers else None
        tools: Sequence[Tool] = conversation.tools
        if conversation.inherits_tools and not tools:
            named = Resolver(records, scope, messages, {}).named_by
            newest = next((f for message in reversed(messages) for f in named(message)), None)
            tools = (newest and stored_tools(self._records, scope, newest.turn.tools_key)) or ()
        listed = [tool for tool in tools if not tool.deferred]
        each = [(tool.name, tool_digest(tool)) for tool in listed]
        digests, set_key = dict(each), digest(*sorted(value for _, value in each)).hex()

        style = self._format.style(conversation)
        root_key = digest(scope, self._format.fingerprint, style.key, set_key.encode())
        projector = image_source.fingerprint if image_source else b""
        resolver = Resolver(
            records, scope, messages, {tool.name: tool for tool in tools}, projector
        )
        history = resolver.resolve(root_key)
        base = history.base()
        tools_key = base.frontier.turn.tools_key if base else listing_key(listed)
        if listed and self._use_frontiers:
            listed = stored_tools(self._records, scope, tools_key) or listed
        # A template's date moves on only where the history is rendered anew anyway.
        continued = self._inputs.continued_turn(history, style)
        today = continued.frontier.turn.today if continued else date.today()
        frame = Frame(listed, style, today)
        prefill = Message("assistant", conversation.prefill, conversation.prefill_reasoning)
        if cut := resolver.cut_off_turn(history.key, prefill):
            prefill = Message("assistant", prefill.text, cut.turn.reasoning)
        given = prefill if prefill.text or prefill.reasoning.strip() else None
        ids = Assembly(self._inputs, scope, history, frame, image_source).build(given, cut, note)
        match = _match(history, messages)
        return Prompt(
            scope, ids, match, history, frame, tools, digests, tools_key, given, image_source
        )

    def keep_tools(self, prompt: Prompt) -> None:
        """Have later prompts list these tools as this one did, if it is the first with them."""
        name = document_name(prompt.tools_key)
        is_new = self._records.document(prompt.scope, name) is None
        if is_new and prompt.frame.tools and self._use_frontiers:
            self._records.put_document(prompt.scope, name, msgspec.json.encode(prompt.frame.tools))

    def raw(self, prompt: RawPrompt) -> Tokens:
        vocabulary = self._inputs.vocabulary
        if isinstance(prompt.content, str):
            refuse_text(prompt.content, self._format.tokenizer, self.max_prompt_tokens)
            tokens = vocabulary.tokenize(prompt.content)
            bos = vocabulary.leading_token
            if bos is not None and tokens[:1].tolist() != [bos]:
                tokens = np.insert(tokens, 0, bos)
        elif all(0 <= token < vocabulary.size for token in prompt.content):
            tokens = np.array(prompt.content, np.int32)
        else:
            raise InvalidRequestError(f"token ids must be below {vocabulary.size}", "prompt")
        if not len(tokens):
            raise InvalidRequestError("the prompt is empty", "prompt")
        return tokens

    def remember(self, prompt: Prompt, turn_id: str, sampled: Sampled) -> Frontier:
        """Record the turn that was generated after `prompt`."""
        ids, texts, reasoning = prompt.ids, sampled.texts, sampled.reasoning
        if prompt.prefill:
            texts = (prompt.prefill.text + "".join(texts[:1]), *texts[1:])
            reasoning = prompt.prefill.reasoning + reasoning
        payload = Payload(
            reply_start=len(ids.tokens),
            thinking_end=len(ids.tokens) + sampled.reasoning_tokens,
            thinking="prefilled" if prompt.prefill else self._thinking(ids.opening, sampled),
            whole=sampled.whole,
            reasoning=reasoning,
            texts=texts,
            calls=sampled.calls,
            call_labels=sampled.call_labels,
            opening=ids.opening,
            tools_key=prompt.tools_key,
            today=prompt.frame.today,
            digest=turn_digest("".join(texts), sampled.calls),
            note_digest=ids.note_digest,
            format_key=self._format.fingerprint,
        )
        base = prompt.history.base()
        parent = base.frontier.id if base else None
        if self._use_frontiers:
            # A quick reply can end before the tools' own turn to be kept.
            self.keep_tools(prompt)
            body = np.array(sampled.ids[: sampled.body_tokens], np.int32)
            self._records.add(
                id=turn_id,
                scope=prompt.scope,
                history=prompt.history.key,
                parent=parent,
                tokens=np.concatenate([ids.tokens, body]),
                aliases=[call.id for call in sampled.calls],
                payload=msgspec.msgpack.encode(payload),
            )
        return Frontier(turn_id, parent, payload)

    def will_rewrite(self, prompt: Prompt) -> bool:
        """Whether a new user turn would have the template write this history anew."""
        return self._inputs.rewrites(prompt.frame.style)

    def next_turn(self, prompt: Prompt, answer: Frontier) -> tuple[Tokens, Sequence[int]]:
        """What the next user turn's prompt will start with, if `will_rewrite`; and its images."""
        messages = [*prompt.history.messages, answer.as_message(), Message("user", "?")]
        history, frame = History(b"", messages), replace(prompt.frame, today=date.today())
        ids = Assembly(self._inputs, prompt.scope, history, frame, prompt.image_source).build()
        return ids.tokens[: ids.last_user_start or 0], ids.image_starts

    def remember_read_ahead(self, prompt: Prompt, answer: Frontier, tokens: Tokens) -> None:
        """Only so that their state can be found, should the turn be deleted."""
        if self._use_frontiers:
            id = read_ahead_id(answer.id)
            self._records.add(
                id=id,
                scope=prompt.scope,
                history=id.encode(),
                parent=answer.id,
                tokens=tokens,
                aliases=(),
                payload=b"",
            )

    def _thinking(self, opening: str, sampled: Sampled) -> ThinkingState:
        if sampled.reasoning_tokens:
            return "closed" if sampled.reasoning_closed else "open"
        return "open" if thinking_is_open(self._format.dialect, opening) else "none"


def _match(history: History, messages: Sequence[Message]) -> str:
    if (last := history.last_turn()) is None:
        return "none"
    message = messages[last.index]
    if last.relation != "same":
        return "edited-turn" if last.relation == "edited" else "edited-history"
    if last.frontier.shares_a_call_id(message):
        return "tool-output-ids"
    return "turn-id" if last.frontier.is_named_by(message) else "history"
