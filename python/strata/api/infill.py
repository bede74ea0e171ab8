"""llama-server's `/infill`, which llama.vim and llama.vscode use."""

from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, ClassVar

from litestar import Response, post
from msgspec.structs import replace

from strata.api.access import owner_of
from strata.api.body import read_body
from strata.api.choices import timings_of
from strata.api.fields import CommonFields, Count, Real
from strata.api.limits import MAX_INPUTS, MAX_TOKENIZE_CHARACTERS, check_count
from strata.api.respond import Http, answer, while_connected
from strata.api.table import Table
from strata.api.writer import Json, Writer
from strata.errors import InvalidRequestError
from strata.events import Delta, Finished, TextDelta
from strata.request import Gap, LineLimits, RawPrompt, Request, Sampling, Snippet

# In the order in which they run, each with the values that turn it off.
_SAMPLERS: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_n_sigma": {"top_n_sigma": -1},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1, "dynatemp_range": 0},
    "infill": {"infill": False},
}
_STOP_TYPES = {"end": "eos", "stop_string": "word"}


class InfillBody(CommonFields, kw_only=True):
    table: ClassVar[Table] = Table("infill")

    input_prefix: str
    input_suffix: str
    input_extra: list[Snippet] = []  # noqa: RUF012
    prompt: str = ""
    samplers: list[str] | None = None
    n_indent: Count | None = None
    t_max_predict_ms: Real | None = None
    response_fields: list[str] | None = None


def _with_only(sampling: Sampling, names: list[str]) -> Sampling:
    if names != [name for name in _SAMPLERS if name in names]:
        message = f"samplers must be some of these, in this order: {', '.join(_SAMPLERS)}"
        raise InvalidRequestError(message, "samplers")
    unused = (values for name, values in _SAMPLERS.items() if name not in names)
    return replace(sampling, **reduce(dict.__or__, unused, {"infill": True}))


class InfillWriter(Writer):
    def __init__(self, body: InfillBody, request: Request) -> None:
        super().__init__(body, request)
        self.body, self.is_truncated = body, False

    def heartbeat(self) -> None:
        self.send({"index": 0, "content": "", "stop": False})

    def delta(self, delta: Delta) -> None:
        if isinstance(delta, TextDelta):
            self.send({"index": 0, "content": delta.text, "stop": False})

    def finish(self, finished: Finished) -> Json:
        prompt_tokens, reply_tokens = finished.report.prompt_tokens, len(finished.reply_ids)
        whole: Any = {
            "index": 0,
            "content": "" if self.streaming else "".join(self.texts),
            "model": self.model,
            "stop": True,
            "stop_type": _STOP_TYPES.get(finished.reason, "limit"),
            "stopping_word": finished.stop_string or "",
            "truncated": self.is_truncated or finished.fills_context,
            "tokens_evaluated": prompt_tokens,
            "tokens_predicted": reply_tokens,
            "tokens_cached": prompt_tokens + max(reply_tokens - 1, 0),
            "timings": timings_of(finished),
        } | self.token_ids(finished)
        chosen = {} if self.body.response_fields else whole
        for path in self.body.response_fields or ():
            with suppress(LookupError, TypeError):
                chosen[path] = reduce(getitem, path.split("/"), whole)
        self.send(reply := chosen | {"strata": finished.report})
        return reply


async def writer_for(http: Http) -> InfillWriter:
    """Its request has no prompt yet, since the router has no vocabulary to make one with."""
    body = await read_body(http, InfillBody)
    check_count(body.input_extra, MAX_INPUTS, "entries", "input_extra")
    texts = {name: getattr(body, name) for name in ("input_prefix", "prompt", "input_suffix")}
    texts["input_extra"] = "".join(each.filename + each.text for each in body.input_extra)
    for name, text in texts.items():
        check_count(text, MAX_TOKENIZE_CHARACTERS, "characters", name)
    request = body.request(RawPrompt(""), owner_of(http), "infill")
    limits = LineLimits(body.n_indent or 0, (body.t_max_predict_ms or 0) / 1000)
    if body.samplers is not None:
        request = replace(request, sampling=_with_only(request.sampling, body.samplers))
    return InfillWriter(body, replace(request, line_limits=limits))


@post("/infill", status_code=200)
async def infill(request: Http) -> Response[Any]:
    writer = await writer_for(request)
    body = writer.body
    gap = Gap(body.input_prefix, body.prompt, body.input_suffix, body.input_extra)
    prompt, left_out = await while_connected(request, request.app.state.service.lay_out(gap))
    for index in range(left_out):
        body.omissions.add("file", f"input_extra[{index}]", "the context has no room for it")
    writer.request = replace(writer.request, prompt=prompt, omitted=body.omissions.logged())
    writer.is_truncated = left_out > 0
    return await answer(request, writer)


ROUTES = [infill]
