"""A trained model, downloaded and converted, with the `openai` SDK as its client."""

import json

import openai
import pytest

from tests.support.agent import SLACK_TOKENS
from tests.support.assets import SMOLLM2, smollm2
from tests.support.programs import needs_hub
from tests.support.server import serve
from tests.support.sweeps import sweep

CITIES = ["Paris", "Rome", "Oslo"]
WEATHER = {
    "name": "get_weather",
    "description": "Get a city's weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": CITIES}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


@pytest.fixture(scope="module")
def server():
    needs_hub(SMOLLM2)
    with serve(smollm2(), ctx_size=2048) as server:
        yield server


def complete(server, messages, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        return client.chat.completions.create(
            model="any", messages=messages, temperature=0, **options
        )


def test_a_plain_question_gets_a_sensible_answer(server):
    question = {"role": "user", "content": "What is the capital of France?"}
    assert "Paris" in complete(server, [question], max_tokens=16).choices[0].message.content


def test_forced_tool_rounds_read_the_floor(server):
    messages = [{"role": "user", "content": "What is the weather in Rome?"}]
    options = {
        "tools": [{"type": "function", "function": WEATHER}],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "max_tokens": 100,
    }
    floor = None
    for number in range(sweep(2, 5)):
        server.wait_idle()
        before = server.decoded_tokens
        reply = complete(server, messages, **options)
        server.wait_idle()
        usage, message = reply.usage, reply.choices[0].message
        read = server.decoded_tokens - before - (usage.completion_tokens - 1)
        assert read == usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
        assert floor is None or read <= floor + SLACK_TOKENS

        (call,) = message.tool_calls
        assert json.loads(call.function.arguments)["city"] in CITIES
        result = f"Sunny, {20 + number} degrees."
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        tail = (
            f"<|im_end|>\n<|im_start|>user\n<tool_response>\n{result}\n</tool_response>"
            "<|im_end|>\n<|im_start|>assistant\n"
        )
        floor = len(server.tokenize(tail))
