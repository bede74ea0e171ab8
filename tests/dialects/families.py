"""The real template of each supported family, and what it writes for a turn."""

import json
from dataclasses import dataclass
from datetime import date
from functools import cache

from strata.dialects import Dialect
from strata.dialects.detection import detect
from strata.request import ToolCall
from strata.template.jinja import Template
from tests.support.assets import template_path

FAMILIES = {
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen3-coder",
    "Qwen3.5-4B": "qwen3-coder",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "deepseek-ai-DeepSeek-V3.2": "deepseek-v3.2",
    "deepseek-ai-DeepSeek-V4": "deepseek-v4",
    "GLM-4.6": "glm-4.6",
    "GLM-4.7-Flash": "glm-4.7",
    "openai-gpt-oss-120b": "harmony",
    "google-gemma-4-31B-it": "gemma-4",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama-3",
    "meta-llama-Llama-3.3-70B-Instruct": "llama-3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-nemo",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-3.2",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
    "moonshotai-Kimi-K2": "kimi-k2",
    "Kimi-K2-Instruct": "kimi-k2",
    "Kimi-K2-Thinking": "kimi-k2",
    "MiniMax-M2": "minimax-m2",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen3-coder",
    "NVIDIA-Nemotron-Nano-v2": "nemotron-2",
    "ibm-granite-granite-4.0": "hermes",
    "LFM2.5-8B-A1B": "lfm2",
    "ByteDance-Seed-OSS": "seed-oss",
    "deepseek-v4.1": "deepseek-v4.1",
    "Kimi-K3": "kimi-k3",
    "muse-glimmer": "muse",
    "MiniMax-M1": "minimax-m1",
    "MiniMax-M3": "minimax-m3",
    "Cohere2MoE": "cohere-2-moe",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "command-r7b",
    "llama-4": "llama-4",
    "llama-4-pythonic": "llama-4-pythonic",
    "meetkai-functionary-medium-v3.1": "functionary-3.1",
    "thinkingmachines-Inkling": "inkling",
    "upstage-Solar-Open-100B": "solar-open",
    "IFM-K2-Horizon": "k2-horizon",
    "tencent-Hy3": "hunyuan-3",
    "GigaChat3.1-10B-A1.8B": "gigachat-3.1",
}
# One for each dialect, and one for each syntax of arguments.
TEMPLATES = list({dialect: name for name, dialect in FAMILIES.items()}.values())
ONE_PER_SYNTAX = [
    "Qwen3.5-4B",
    "Qwen-Qwen3-0.6B",
    "google-gemma-4-31B-it",
    "LFM2.5-8B-A1B",
    "MiniMax-M3",
]
# The tokens with which these models end a turn, as llama.cpp knows them.
END_MARKERS = (
    *("<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<turn|>", "<|tool_response>"),
    *("<｜end▁of▁sentence｜>", "<|end_of_text|>", "[e~[", "<|observation|>", "<seed:eos>"),
    *("<SPECIAL_12>", "<|end_of_msg|>", "<|eot|>", "<end_of_sentence>", "<|END_OF_TURN_TOKEN|>"),
    *("<|eom_id|>", "<|content_model_end_sampling|>", "<|calls|>", "<|ifm|im_end|>"),
    *("<｜hy_eos:opensource｜>", "<|message_sep|>"),
)
_QUESTION = {"role": "user", "content": "QUESTION"}
_LISTED = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}


def _render(template, messages):
    variables = {"messages": messages, "add_generation_prompt": True, "enable_thinking": True}
    variables |= {"thinking": True, "tools": [{"type": "function", "function": _LISTED}]}
    return template.render(variables, date(2025, 1, 1)).partition("QUESTION")[2]


def _round(calls, reasoning=""):
    listed = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(calls)
    ]
    result = {"role": "tool", "tool_call_id": "call00000", "name": "f", "content": "RESULT"}
    turn = {"role": "assistant", "content": "", "tool_calls": listed}
    return [_QUESTION, turn | {"reasoning_content": reasoning}, result]


@dataclass(frozen=True)
class Family:
    template: Template
    dialect: Dialect

    def calls_text(self, calls):
        """The template's spelling of (name, arguments) pairs, up to the end of the turn."""
        text = _render(self.template, _round(calls)).rpartition("RESULT")[0]
        syntax = self.dialect.calls
        if syntax.opener:
            text = text[text.index(syntax.address.replace("{name}", calls[0][0]) + syntax.opener) :]
        else:
            text = text.removeprefix(_render(self.template, [_QUESTION]))
        return text[: min(text.index(end) for end in END_MARKERS if end in text)]


@cache
def family(name):
    source = template_path(name).read_text()
    template = Template(source, "", "<|im_end|>")
    call = ToolCall("call00000", "f", '{"key": "value"}')
    text = _render(template, _round([(call.name, json.loads(call.arguments))], "Hm."))
    return Family(template, detect(text.partition("RESULT")[0], call, source))
