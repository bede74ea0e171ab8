"""Reads a request's demands into the rules of one reply."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from strata.decoding.compiler import Compiler, refuse_oversized
from strata.decoding.decoder import ReplyDecoder, Rules, Sampler
from strata.decoding.logprobs import LogprobLabeller
from strata.decoding.marker_tokens import MarkerTokens
from strata.decoding.masks import GrammarMask
from strata.decoding.output import Output
from strata.decoding.partial import PartialReply
from strata.dialects import Dialect
from strata.dialects.dialect import Calls
from strata.dialects.grammar.answer import Allowed, Shape
from strata.dialects.parsing.calls import Offer
from strata.dialects.parsing.parser import ReplyParser
from strata.errors import InvalidRequestError
from strata.events import Event, Unenforced
from strata.request import Conversation, Request, Tool, ToolChoice
from strata.settings import Settings
from strata.tokens import Vocabulary

WRAP_UP = "\n\nI have thought about this enough, and will act on what I have now."
# For a raw prompt, in whose continuation nothing is a marker.
_PLAIN = Dialect("plain", Calls(opener="", head=""))


class DecoderFactory:
    """Safe to use from any thread."""

    def __init__(self, vocabulary: Vocabulary, dialect: Dialect, settings: Settings) -> None:
        self._chat = Compiler(MarkerTokens(vocabulary, dialect))
        self._raw = Compiler(MarkerTokens(vocabulary, _PLAIN))
        self._settings = settings

    def check(self, request: Request) -> None:
        """Before the prompt is built, which shows the answer's schema and would only overflow."""
        if output := request.output:
            refuse_oversized(Shape(output.name, output.schema), "response_format")

    def create(
        self,
        request: Request,
        *,
        tools: Sequence[Tool],
        opening: str,
        max_tokens: int,
        sampler: Sampler,
        emit: Callable[[Event], None],
    ) -> ReplyDecoder:
        """`opening` is the generation prompt's text, with any prefill. May compile a grammar."""
        prompt, choice = request.prompt, request.tool_choice
        if isinstance(prompt, Conversation):
            compiler, prefill = self._chat, prompt.prefill
            # Reasoning with no text after it leaves the thinking open.
            opening = opening if prefill else opening.removesuffix(prompt.prefill_reasoning)
        else:
            compiler, prefill, tools = self._raw, "", ()
        markers = compiler.markers
        callable_tools = _callable(tools, choice)
        grammar, unenforced = None, list[Unenforced]()
        header = markers.dialect.text_header
        if request.grammar is not None:
            if callable_tools:
                raise InvalidRequestError("grammar cannot be used with tools", "grammar")
            grammar = _after_prefill(compiler.gbnf(request.grammar), "", prefill)
        elif allowed := _allowed(request, tools, callable_tools):
            grammar, unenforced = compiler.token_mask(allowed)
            grammar = _after_prefill(grammar, header, prefill)
        labeller = LogprobLabeller(emit)
        given = Output(request, emit if request.top_logprobs is None else labeller.put, unenforced)
        parser = ReplyParser(
            markers.dialect,
            Offer(
                {tool.name: tool.parameters for tool in callable_tools},
                is_constrained=grammar is not None or not choice.parallel,
            ),
            given,
            opening=opening,
            prefilled=bool(prefill),
            close_is_token=markers.close_token is not None,
            is_verbatim=request.output is not None or request.grammar is not None,
        )
        budget = request.reasoning_budget_tokens
        budget = self._settings.reasoning_budget if budget is None else budget
        rules = Rules(
            max_tokens=max_tokens,
            budget_tokens=budget if budget >= 0 else None,
            budget_message=self._budget_message(request, budget, markers),
            top_logprobs=request.top_logprobs,
            grammar=grammar,
            is_exact=request.grammar is not None,
            header="" if prefill else header,
            force_call=choice.mode == "required",
            one_call=not choice.parallel,
        )
        return ReplyDecoder(PartialReply(parser, given, markers), rules, markers, sampler, labeller)

    def _budget_message(self, request: Request, budget: int, markers: MarkerTokens) -> str:
        given = (request.reasoning_budget_message, self._settings.reasoning_budget_message)
        message = next((text for text in given if text is not None), WRAP_UP if budget else "")
        # Where any spelling of the marker closes the thinking, the message ends there.
        close = markers.dialect.think_close
        return message.partition(close)[0] if close and markers.close_token is None else message


def _callable(tools: Sequence[Tool], choice: ToolChoice) -> Sequence[Tool]:
    if choice.mode == "none":
        return ()
    if unknown := choice.names and set(choice.names) - {tool.name for tool in tools}:
        message = f"tool_choice names {min(unknown)!r}, which is not among the tools"
        raise InvalidRequestError(message, "tool_choice")
    if choice.mode == "required" and not tools:
        raise InvalidRequestError(
            "tool_choice demands a call, but there are no tools", "tool_choice"
        )
    return [tool for tool in tools if tool.name in choice.names] if choice.names else tools


def _allowed(request: Request, tools: Sequence[Tool], usable: Sequence[Tool]) -> Allowed | None:
    """None for an ordinary request, which needs no grammar."""
    choice, output = request.tool_choice, request.output
    if choice.mode == "required":
        shapes = [Shape(tool.name, tool.parameters, tool.strict) for tool in usable]
        # A choice of one tool by name asks for exactly one call.
        return Allowed(shapes, choice.parallel and len(choice.names) != 1)
    if output is None and len(usable) == len(tools) and not any(tool.strict for tool in tools):
        return None
    shapes = [Shape(t.name, t.parameters if t.strict else {}, t.strict) for t in usable]
    allowed = Allowed(shapes, choice.parallel, text=output is None)
    if output is None:
        return allowed
    return replace(allowed, answer=Shape(output.name, output.schema, output.strict))


def _after_prefill(grammar: GrammarMask, header: str, prefill: str) -> GrammarMask:
    """A prefill that the grammar cannot have begun with stands before what it holds."""
    if not prefill:
        return grammar
    return grammar.after(header + prefill) or grammar.after(header) or grammar
