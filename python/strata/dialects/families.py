"""The families, one row each."""

from collections.abc import Mapping
from dataclasses import replace

from strata.dialects.dialect import GEMMA, PYTHON, Calls, Dialect, Nested, Tagged, Thinking

THINK = Thinking("<think>", "</think>", before_close="\n", after_close="\n\n")
_THINK_TIGHT = Thinking("<think>", "</think>")
_THINK_LINE = Thinking("<think>", "</think>", before_close="\n", after_close="\n")
_THINK_MISTRAL = Thinking("[THINK]", "[/THINK]")

_TOOL_RESPONSE = ("<tool_response>", "</tool_response>")
_OBJECT_HEAD = '{"name": "{name}", "arguments": '
_LLAMA_CALL = Calls("", '{"name": "{name}", "parameters": ', tail="}", is_object=True)
_ASSISTANT = "<|start|>assistant"
_MINIMAX = "]<]minimax[>["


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


def _dsml(name: str, prefix: str, section: str, *results: str) -> Dialect:
    calls = _invocations(prefix + section, prefix, ' string="{string}"')
    return Dialect(name, calls, _THINK_TIGHT, template_markers=results)


def _key_and_value(gap: str, name: str = "{}") -> Tagged:
    key, value = name.format("arg_key"), name.format("arg_value")
    return Tagged(f"{gap}<{key}>{{key}}</{key}>{gap}<{value}>", f"</{value}>")


def _glm(name: str, gap: str) -> Dialect:
    return Dialect(
        name,
        Calls("<tool_call>", "{name}", _key_and_value(gap), tail=f"{gap}</tool_call>"),
        replace(_THINK_TIGHT, after_close=gap),
        turn_ends=("<|observation|>", "<|user|>"),
        template_markers=_TOOL_RESPONSE,
    )


def _glm_in_a_section(name: str, tag: str, after_name: str = "") -> Dialect:
    """`tag` makes the family's tags from the usual names."""
    section, call, think = map(tag.format, ("tool_calls", "tool_call", "think"))
    calls = Calls(
        opener=f"<{section}>",
        head=f"\n<{call}>{{name}}{after_name}",
        arguments=_key_and_value("\n", tag),
        tail=f"\n</{call}>",
        closer=f"\n</{section}>",
        separator="",
    )
    return Dialect(name, calls, Thinking(f"<{think}>", f"</{think}>"))


def _cohere(name: str, text: str, *off_options: tuple[str, object]) -> Dialect:
    calls = Calls(
        opener="<|START_ACTION|>[",
        head='\n    {"tool_call_id": "{number}", "tool_name": "{name}", "parameters": ',
        tail="}",
        closer="\n]<|END_ACTION|>",
        separator=",",
        is_object=True,
    )
    return Dialect(
        name,
        calls,
        Thinking("<|START_THINKING|>", "<|END_THINKING|>", off_options=off_options),
        message_end=f"<|END_{text}|>",
        text_headers=(f"<|START_{text}|>",),
    )


def _kimi_tag(step: str, name: str) -> str:
    return f"<|{step}|>{name}<|sep|>"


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


_KIMI_CALLS = Calls(
    opener=_kimi_tag("open", "tools"),
    head=_kimi_tag("open", 'call tool="{name}" index="{number}"'),
    arguments=Tagged(
        _kimi_tag("open", 'argument key="{key}" type="{kind}"'), _kimi_tag("close", "argument")
    ),
    tail=_kimi_tag("close", "call"),
    closer=_kimi_tag("close", "tools") + _kimi_tag("close", "message"),
    separator="",
    other_heads=(_kimi_tag("open", 'call tool="{name}"'),),
)
_HERMES = Dialect(
    "hermes",
    Calls("<tool_call>", "\n" + _OBJECT_HEAD, tail="}", closer="\n</tool_call>", is_object=True),
    THINK,
    template_markers=_TOOL_RESPONSE,
)

_ROWS = (
    _HERMES,
    Dialect("qwen3-coder", _functions("tool_call", "\n"), THINK, template_markers=_TOOL_RESPONSE),
    _deepseek("deepseek-v3.1", "{name}<｜tool▁sep｜>", ""),
    _deepseek("deepseek-r1", "function<｜tool▁sep｜>{name}\n```json\n", "\n```"),
    _dsml(
        "deepseek-v3.2", "｜DSML｜", "function_calls", "<function_results>", "</function_results>"
    ),
    _dsml("deepseek-v4", "｜DSML｜", "tool_calls", "<tool_result>", "</tool_result>"),
    _dsml("deepseek-v4.1", "｜DSML｜ ", "calls", "<tool_result>", "</tool_result>"),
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
        Thinking(
            "<|channel|>analysis<|message|>",
            "<|end|>",
            after_close=_ASSISTANT,
            other_opens=(
                "<|channel|>{channel} to=assistant<|channel|>analysis<|message|>",
                "<|channel|>{channel}<|channel|>analysis<|message|>",
                "to=assistant<|channel|>analysis<|message|>",
            ),
        ),
        message_start=_ASSISTANT,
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
    Dialect("llama-3", replace(_LLAMA_CALL, parallel=False), message_start="<|python_tag|>"),
    Dialect(
        "llama-4",
        replace(_LLAMA_CALL, separator=""),
        message_start="<|python_start|>",
        message_end="<|python_end|>",
    ),
    Dialect(
        "llama-4-pythonic",
        Calls("[", "{name}", PYTHON, closer="]", separator=", "),
        message_start="<|python_start|>",
        message_end="<|python_end|>",
    ),
    Dialect("functionary-3.1", Calls("<function=", "{name}>", tail="</function>")),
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
            other_heads=(
                "<|tool_call_begin|>{name}:{index}<|tool_call_argument_begin|>",
                "<|tool_call_begin|>{name}<|tool_call_argument_begin|>",
            ),
        ),
        _THINK_TIGHT,
    ),
    Dialect(
        "kimi-k3",
        replace(_KIMI_CALLS, opener=_kimi_tag("close", "response") + _KIMI_CALLS.opener),
        Thinking(
            _kimi_tag("open", "think"),
            _kimi_tag("close", "think"),
            after_close=_kimi_tag("open", "response"),
        ),
        message_start=_kimi_tag("open", "response"),
        message_end=_kimi_tag("close", "response") + _kimi_tag("close", "message"),
        turn_ends=("<|end_of_msg|>",),
        siblings=(_KIMI_CALLS,),
    ),
    Dialect(
        "minimax-m1",
        replace(_HERMES.calls, opener="<tool_calls>", closer="\n</tool_calls>", separator=""),
        THINK,
    ),
    Dialect("minimax-m2", _invocations("minimax:tool_call"), THINK),
    Dialect(
        "minimax-m3",
        Calls(
            opener=f"{_MINIMAX}<tool_call>",
            head=f'\n{_MINIMAX}<invoke name="{{name}}">',
            arguments=Nested(_MINIMAX),
            tail=f"{_MINIMAX}</invoke>",
            closer=f"\n{_MINIMAX}</tool_call>",
            separator="",
        ),
        Thinking("<mm:think>", "</mm:think>", off_options=(("thinking_mode", "disabled"),)),
    ),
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
    _cohere("cohere-2-moe", "TEXT", ("reasoning", False)),
    _cohere("command-r7b", "RESPONSE"),
    Dialect(
        "muse",
        replace(_invocations("atem:function_calls", "atem:"), address=" to={name}<|message|>"),
        Thinking(" to=self<|message|>", "<|eom|>", after_close=_ASSISTANT),
        message_start=_ASSISTANT,
        message_end="<|eom|>",
        text_headers=(" to=user<|message|>", "to={name}<|message|>", "<|message|>"),
    ),
    Dialect(
        "inkling",
        Calls(
            opener="<|content_invoke_tool_json|>",
            head='{"name":"{name}","args":',
            tail="}",
            is_object=True,
            address="{name}",
        ),
        Thinking("<|content_thinking|>", "<|end_message|>", after_close="<|message_model|>"),
        message_start="<|message_model|>",
        message_end="<|end_message|>",
        text_headers=("<|content_text|>",),
        turn_ends=("<|content_model_end_sampling|>",),
    ),
    Dialect(
        "solar-open",
        Calls(
            opener="<|tool_calls|>",
            head="<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",
            tail="<|tool_call:end|>",
            separator="",
        ),
        Thinking("<|think|>", "<|end|>", after_close="<|begin|>assistant"),
        message_start="<|begin|>assistant",
        message_end="<|end|>",
        text_headers=("<|content|>",),
        turn_ends=("<|end|>", "<|calls|>"),
    ),
    _glm_in_a_section("k2-horizon", "ifm|{}"),
    _glm_in_a_section("hunyuan-3", "{}:opensource", "<tool_sep:opensource>"),
    Dialect(
        "apriel",
        replace(_object_list("<tool_calls>[", "</tool_calls>"), late_label=', "id": "{id}"'),
        Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "\n", "\n"),
        message_end="[END FINAL RESPONSE]",
        turn_ends=("<|end|>",),
    ),
    Dialect(
        "gigachat-3.1",
        Calls("<|function_call|>", _OBJECT_HEAD, tail="}", is_object=True, parallel=False),
    ),
)

# The models of each group also write each other's calls. Any model may write Hermes JSON.
_RELATIVES = (
    ("hermes", "qwen3-coder", "glm-4.6", "glm-4.7"),
    ("qwen3-coder", "seed-oss"),
    ("qwen3-coder", "nemotron-2"),
    ("deepseek-r1", "deepseek-v3.1", "deepseek-v3.2", "deepseek-v4", "deepseek-v4.1"),
    ("llama-3", "llama-4", "llama-4-pythonic", "functionary-3.1"),
    ("mistral", "mistral-3.2", "mistral-nemo"),
    ("kimi-k2", "kimi-k3"),
    ("minimax-m1", "minimax-m2", "minimax-m3"),
)


def _with_siblings(row: Dialect) -> Dialect:
    names = {_HERMES.name, *(name for group in _RELATIVES if row.name in group for name in group)}
    siblings = (other.calls for other in _ROWS if other.name in names and other is not row)
    return replace(row, siblings=(*row.siblings, *siblings))


DIALECTS: Mapping[str, Dialect] = {row.name: _with_siblings(row) for row in _ROWS}
FALLBACK = DIALECTS[_HERMES.name]
