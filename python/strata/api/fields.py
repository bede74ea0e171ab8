"""The fields that every route accepts: sampling, and Strata's extensions."""

import math
from functools import cached_property
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from strata.api.limits import (
    MAX_GRAMMAR_CHARACTERS,
    MAX_GRAMMAR_RULES,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    MAX_TOP_LOGPROBS,
    MAX_WRAP_UP_CHARACTERS,
    check_count,
    check_schema,
)
from strata.api.omissions import Omissions
from strata.api.table import COMMON, Table
from strata.api.thinking import Budget, ThinkingFields, first_given
from strata.errors import InvalidRequestError
from strata.request import Conversation, JsonOutput, RawPrompt, Request, Sampling, Scope

# The bounds keep values within llama.cpp's C types. As in llama-server, -1 means "no limit".
Count = Annotated[int, Meta(ge=-1, lt=2**31)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-100, le=100)]
Repetition = Annotated[float, Meta(ge=0.01, le=100)]
Real = Annotated[float, Meta(ge=-1e30, le=1e30)]
Bias = Real | bool
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class CommonFields(ThinkingFields, kw_only=True, dict=True):
    table: ClassVar[Table] = COMMON

    model: str | None = None
    stream: bool | None = None
    stop: str | list[str] | None = None
    max_tokens: Budget | None = None
    max_completion_tokens: Budget | None = None
    n_predict: Budget | None = None

    # Each field of `Sampling`, under its own name. The sampler checks what is not bounded here.
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Count | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical_p: Probability | None = None
    top_n_sigma: Real | None = None
    repeat_penalty: Repetition | None = None
    repeat_last_n: Count | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    dry_multiplier: Real | None = None
    dry_base: Real | None = None
    dry_allowed_length: Count | None = None
    dry_penalty_last_n: Count | None = None
    dry_sequence_breakers: tuple[str, ...] | None = None
    xtc_probability: Probability | None = None
    xtc_threshold: Probability | None = None
    dynatemp_range: Penalty | None = None
    dynatemp_exponent: Penalty | None = None
    mirostat: Count | None = None
    mirostat_tau: Real | None = None
    mirostat_eta: Real | None = None
    seed: int | None = None
    logit_bias: dict[TokenId, Bias] | list[tuple[TokenId, Bias]] | None = None
    ignore_eos: bool | None = None
    # vLLM's name for `repeat_penalty`.
    repetition_penalty: Repetition | None = None

    grammar: str | None = None
    json_schema: dict[str, Any] | None = None

    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    strata_checkpoint: bool | None = None
    return_token_ids: bool | None = None

    @cached_property
    def omissions(self) -> Omissions:
        return Omissions(self.table)

    def request(
        self,
        prompt: Conversation | RawPrompt,
        owner: str,
        route: str,
        max_tokens: int | None = None,
        stop: str | list[str] | None = None,
        output: tuple[str, JsonOutput | None] = ("", None),
    ) -> Request:
        """The last three are from the protocol's own fields; `output` has that field's name."""
        limit = first_given(self.n_predict, self.max_completion_tokens, max_tokens, self.max_tokens)
        given = dict([output])
        grammar = self.grammar or None
        check_count(grammar or "", MAX_GRAMMAR_CHARACTERS, "characters", "grammar")
        check_count((grammar or "").split("::=")[1:], MAX_GRAMMAR_RULES, "rules", "grammar")
        wrap_up = self.reasoning_budget_message or ""
        check_count(wrap_up, MAX_WRAP_UP_CHARACTERS, "characters", "reasoning_budget_message")
        if self.json_schema is not None:
            check_schema(self.json_schema, "json_schema")
            given["json_schema"] = JsonOutput(self.json_schema)
        formats = [name for name, value in (given | {"grammar": grammar}).items() if value]
        if len(formats) > 1:
            message = f"{' and '.join(formats)} cannot be used together"
            raise InvalidRequestError(message, formats[-1])
        return Request(
            prompt,
            scope=Scope(owner, self.cache_salt or ""),
            route=route,
            sampling=self._sampling(),
            max_tokens=None if limit == -1 else limit,
            stop=_stop_strings(stop or self.stop),
            output=next(filter(None, given.values()), None),
            grammar=grammar,
            reasoning_budget_tokens=self.budget_tokens,
            reasoning_budget_message=self.reasoning_budget_message,
            save_state=self.strata_checkpoint is not False,
            omitted=self.omissions.logged(),
        )

    def _sampling(self) -> Sampling:
        names = Sampling.__struct_fields__
        given: dict[str, Any] = {name: getattr(self, name, None) for name in names}
        given["repeat_penalty"] = first_given(self.repeat_penalty, self.repetition_penalty)
        # llama-server's way to ban a token is `false`.
        biases = dict(self.logit_bias or {}).items()
        given["logit_bias"] = {id: -math.inf if b is False else float(b) for id, b in biases}
        return Sampling(**given)


def _stop_strings(stop: str | list[str] | None) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop or []
    check_count(strings, MAX_STOP_STRINGS, "strings", "stop")
    for index, string in enumerate(strings):
        check_count(string, MAX_STOP_CHARACTERS, "characters", f"stop[{index}]")
    return tuple(filter(None, strings))
