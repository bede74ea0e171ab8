"""The SDKs' own stream helpers must add a stream up to the unstreamed reply."""

import re

import anthropic
import msgspec
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.wire import PATHS, TOOLS, body, post, stream, thought
from tests.support.agent import call_text
from tests.support.replies import every_logprob

TWO_CALLS = thought(
    f"On it 😀\n\n{call_text('shell', command='ls é')}\n{call_text('shell', command='pwd')}"
)
each_reply = pytest.mark.parametrize(
    "reply", [TWO_CALLS, thought("Plain."), thought("")], ids=["calls", "answer", "empty"]
)
_RANDOM = re.compile(r'"(call_|toolu_|(?:[a-z]+_)?strata)[A-Za-z0-9]+')


def comparable(value, *ignored):
    """Without random ids, nulls, and the fields that an SDK's helper adds."""
    if isinstance(value, list):
        return [comparable(item, *ignored) for item in value]
    if isinstance(value, dict):
        kept = {k: v for k, v in value.items() if v is not None and k not in ignored}
        return {key: comparable(item, *ignored) for key, item in kept.items()}
    return _RANDOM.sub(r'"\1', msgspec.json.encode(value).decode())


def sdk_arguments(protocol, **fields):
    request = body(protocol, tools=TOOLS[protocol], **fields)
    request["extra_body"] = {"cache_salt": request.pop("cache_salt")}
    return request


@pytest.fixture
def openai_client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


@each_reply
def test_chat(server, openai_client, reply):
    completions = openai_client.chat.completions
    fields = {"logprobs": True, "top_logprobs": 2}
    server.say(reply)
    whole = completions.create(**sdk_arguments("chat", **fields))
    server.say(reply)
    usage = {"include_usage": True}
    with completions.stream(**sdk_arguments("chat", stream_options=usage, **fields)) as events:
        summed = events.get_final_completion()
    assert len(every_logprob(whole.choices[0].to_dict())) == whole.usage.completion_tokens
    # Of the lists of log-probabilities, the SDK adds up only those that OpenAI defines.
    for reply in (whole, summed):
        reply.choices[0].logprobs.model_extra.clear()
    ignored = ("index", "logprob")
    assert comparable(summed.to_dict()["choices"], *ignored) == comparable(
        whole.to_dict()["choices"], *ignored
    )
    assert summed.usage == whole.usage
    assert summed.model == whole.model == "any-name"


@each_reply
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_messages(server, reply, display):
    fields = {"max_tokens": 500, "thinking": {"type": "adaptive", "display": display}}
    with anthropic.Anthropic(base_url=server.url, api_key="any", max_retries=0) as client:
        server.say(reply)
        whole = client.messages.create(**sdk_arguments("messages", **fields))
        server.say(reply)
        with client.messages.stream(**sdk_arguments("messages", **fields)) as events:
            summed = events.get_final_message()
    assert comparable(summed.to_dict(), "id") == comparable(whole.to_dict(), "id", "strata")
    assert whole.content[0].signature
    assert bool(whole.content[0].thinking) == (display != "omitted")
    assert all(block.id.startswith("toolu_") for block in whole.content if block.type == "tool_use")


@each_reply
@pytest.mark.parametrize("summary", [None, "auto"])
def test_responses(server, openai_client, reply, summary):
    server.say(reply)
    whole = openai_client.responses.create(
        **sdk_arguments("responses", reasoning={"summary": summary})
    )
    server.say(reply)
    request = sdk_arguments("responses", reasoning={"summary": summary})
    with openai_client.responses.stream(**request) as events:
        deltas = [event for event in events if event.type.endswith(".delta")]
        summed = events.get_final_response()
    assert comparable(summed.to_dict()["output"]) == comparable(whole.to_dict()["output"])
    assert summed.usage == whole.usage
    for index, item in enumerate(summed.output):
        own = [e for e in deltas if e.item_id == item.id and "summary" not in e.type]
        assert {event.output_index for event in own} == {index}
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own) == text


def test_responses_events_are_valid_numbered_and_nested(server):
    server.say(TWO_CALLS)
    tools = [tool | {"strict": False} for tool in TOOLS["responses"]]
    events = stream(
        server, "responses", body("responses", tools=tools, reasoning={"summary": "auto"})
    )
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    edges = [(e["type"], e["output_index"]) for e in events if ".output_item." in e["type"]]
    assert edges == [(f"response.output_item.{s}", i) for i in range(4) for s in ("added", "done")]


@pytest.mark.parametrize("protocol", PATHS)
def test_the_report_ends_every_reply(server, protocol):
    whole = post(server, protocol, body(protocol))["strata"]
    assert whole["new_tokens"] == whole["prompt_tokens"] > 0
    assert stream(server, protocol, body(protocol))[-1]["strata"] == whole


def test_half_a_call_never_looks_complete(server):
    opening = thought("<tool_call>\n<function=shell>\n<parameter=command>\none two three")
    limit = len(server.tokenize(opening))

    def cut(send, protocol):
        server.say(f"{opening} four five\n</parameter>\n</function>\n</tool_call>")
        limits = {"max_tokens": limit, "max_output_tokens": limit}
        return send(server, protocol, body(protocol, tools=TOOLS[protocol], **limits))

    (choice,) = cut(post, "chat")["choices"]
    assert choice["finish_reason"] == "length"
    assert not choice["message"]["tool_calls"][0]["function"]["arguments"].endswith("}")

    message = cut(post, "messages")
    assert message["stop_reason"] == "max_tokens"
    assert [block["type"] for block in message["content"]] == ["thinking"]
    assert [e["index"] for e in cut(stream, "messages") if e["type"] == "content_block_stop"] == [0]

    events = cut(stream, "responses")
    assert events[-1]["type"] == "response.incomplete"
    assert events[-1]["response"]["output"][-1]["status"] == "incomplete"
    assert not [e for e in events if e["type"].endswith(".done") and e["output_index"] == 1]


def test_a_stop_sequence_is_named(server):
    server.say(thought("one two three"))
    message = post(server, "messages", body("messages", stop_sequences=[" two"]))
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " two")
    assert message["content"][-1]["text"] == "one"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_raw_completions_stream_and_share_the_cache(server, openai_client):
    request = {"model": "m", "max_tokens": 4, "logprobs": 1, "extra_body": {"cache_salt": "raw"}}
    prompt = "Once upon a time there was"
    server.say(" a small cat that slept")
    whole = openai_client.completions.create(prompt=prompt, **request)
    server.say(" a small cat that slept")
    ids = server.tokenize(prompt)
    chunks = list(openai_client.completions.create(prompt=ids, stream=True, **request))
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks)
    first_four = server.tokenize(" a small cat that slept")[:4]
    assert whole.choices[0].logprobs.tokens == [server.text_of([id]) for id in first_four]
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert chunks[-1].timings["cache_n"] == len(ids)


def test_token_ids_and_timings(server):
    server.say(thought("Hi"))
    reply = post(server, "chat", body("chat", return_token_ids=True))
    assert server.text_of(reply["choices"][0]["token_ids"]).startswith(thought("Hi"))
    assert len(reply["prompt_token_ids"]) == reply["usage"]["prompt_tokens"]
    assert reply["timings"]["prompt_n"] == reply["usage"]["prompt_tokens"]
    assert reply["timings"]["predicted_n"] == len(reply["choices"][0]["token_ids"])
