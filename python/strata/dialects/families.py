"""The families, one row each."""

from collections.abc import Mapping
from dataclasses import replace

from strata.dialects.dialect import GEMMA, PYTHON, Calls, Dialect, Tagged, Thinking

THINK = Thinking("<think>", "</think>", before_close="\n", after_close="\n\n")
_THINK_TIGHT = Thinking("<think>", "</think>")
_THINK_LINE = Thinking("<think>", "</think>", before_close="\n", after_close="\n")
_THINK_MISTRAL = Thinking("[THINK]", "[/THINK]")

_TOOL_RESPONSE = ("<tool_response>", "</tool_response>")
_OBJECT_HEAD = '{"name": "{name}", "arguments": '


def _object_list(opener: str, closer: str) -> Calls:
    """Calls as the items of one JSON list."""
    return Calls(
        opener, _OBJECT_HEAD, tail="}", closer="]" + closer, separator=", ", is_object=True
    )


def _functions(tag: str, frame: str) -> Calls:
    return Calls(
        opener=f"<{tag}>",
        head="\n<function={name}>",
        arguments=Tagged("\n<parameter={key}>", "</parameter>", frame),
        tail="\n</function>",
        closer=f"\n</{tag}>",
    )


def _invocations(section: str, prefix: str = "", attribute: str = "") -> Calls:
    return Calls(
        opener=f"<{section}>",
        head=f'\n<{prefix}invoke name="{{name}}">',
        arguments=Tagged(
            f'\n<{prefix}parameter name="{{key}}"{attribute}>', f"</{prefix}parameter>"
        ),
        tail=f"\n</{prefix}invoke>",
        closer=f"\n</{section}>",
        separator="",
    )


def _dsml(name: str, section: str, *results: str) -> Dialect:
    calls = _invocations(f"｜DSML｜{section}", "｜DSML｜", ' string="{string}"')
    return Dialect(name, calls, _THINK_TIGHT, template_markers=results)


def _glm(name: str, gap: str) -> Dialect:
    arguments = Tagged(f"{gap}<arg_key>{{key}}</arg_key>{gap}<arg_value>", "</arg_value>")
    return Dialect(
        name,
        Calls("<tool_call>", "{name}", arguments, tail=f"{gap}</tool_call>"),
        replace(_THINK_TIGHT, after_close=gap),
        turn_ends=("<|observation|>", "<|user|>"),
        template_markers=_TOOL_RESPONSE,
    )


def _deepseek(name: str, head: str, tail: str) -> Dialect:
    calls = Calls(
        opener="<｜tool▁calls▁begin｜>",
        head="<｜tool▁call▁begin｜>" + head,
        tail=tail + "<｜tool▁call▁end｜>",
        closer="<｜tool▁calls▁end｜>",
        separator="",
    )
    results = ("<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>")
    return Dialect(name, calls, _THINK_TIGHT, template_markers=results)


def _mistral(name: str, head: str, other_head: str) -> Dialect:
    return Dialect(name, Calls("[TOOL_CALLS]", head, other_heads=(other_head,)), _THINK_MISTRAL)


FALLBACK = Dialect(
    "hermes",
    Calls("<tool_call>", "\n" + _OBJECT_HEAD, tail="}", closer="\n</tool_call>", is_object=True),
    THINK,
    template_markers=_TOOL_RESPONSE,
)

_ROWS = (
    FALLBACK,
    Dialect("qwen3-coder", _functions("tool_call", "\n"), THINK, template_markers=_TOOL_RESPONSE),
    _deepseek("deepseek-v3.1", "{name}<｜tool▁sep｜>", ""),
    _deepseek("deepseek-r1", "function<｜tool▁sep｜>{name}\n```json\n", "\n```"),
    _dsml("deepseek-v3.2", "function_calls", "<function_results>", "</function_results>"),
    _dsml("deepseek-v4", "tool_calls", "<tool_result>", "</tool_result>"),
    _glm("glm-4.6", "\n"),
    _glm("glm-4.7", ""),
    Dialect(
        "harmony",
        Calls(
            opener="",
            head="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
            other_heads=(
                "<|channel|>{channel} to=functions.{name}{any}<|message|>",
                "to=functions.{name}{any}<|message|>",
                "<|channel|>{channel} to={name}{any}<|message|>",
            ),
            parallel=False,
        ),
        Thinking("<|channel|>analysis<|message|>", "<|end|>", after_close="<|start|>assistant"),
        message_start="<|start|>assistant",
        message_end="<|end|>",
        text_headers=("<|channel|>final<|message|>", "<|channel|>{any}<|message|>"),
        turn_ends=("<|end|>",),
    ),
    Dialect(
        "gemma-4",
        Calls("<|tool_call>", "call:{name}", GEMMA, closer="<tool_call|>"),
        Thinking("<|channel>thought", "<channel|>", before_close="\n"),
        turn_ends=("<|tool_response>",),
        template_markers=("<tool_response|>",),
    ),
    Dialect(
        "llama-3",
        Calls("", '{"name": "{name}", "parameters": ', tail="}", is_object=True, parallel=False),
        message_start="<|python_tag|>",
    ),
    _mistral("mistral", "{name}[ARGS]", "{name}[CALL_ID]{id}[ARGS]"),
    _mistral("mistral-3.2", "{name}[CALL_ID]{id}[ARGS]", "{name}[ARGS]"),
    Dialect(
        "mistral-nemo", replace(_object_list("[TOOL_CALLS][", ""), late_label=', "id": "{id}"')
    ),
    Dialect(
        "kimi-k2",
        Calls(
            opener="<|tool_calls_section_begin|>",
            head="<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
            tail="<|tool_call_end|>",
            closer="<|tool_calls_section_end|>",
            separator="",
        ),
        _THINK_TIGHT,
    ),
    Dialect("minimax-m2", _invocations("minimax:tool_call"), THINK),
    Dialect(
        "lfm2",
        Calls(
            "<|tool_call_start|>[", "{name}", PYTHON, closer="]<|tool_call_end|>", separator=", "
        ),
        _THINK_TIGHT,
    ),
    Dialect("granite-3", _object_list("<|tool_call|>[", "")),
    Dialect("nemotron-2", _object_list("<TOOLCALL>[", "</TOOLCALL>"), _THINK_LINE),
    Dialect(
        "seed-oss",
        _functions("seed:tool_call", ""),
        Thinking("<seed:think>", "</seed:think>", after_close="\n"),
    ),
)

DIALECTS: Mapping[str, Dialect] = {row.name: row for row in _ROWS}
