"""Summaries on the Responses API, and counting its input."""

import pytest

from strata.errors import InvalidRequestError
from tests.api.wire import TOOLS, body, counting_reads, floor_of, parse, post, stream, thought
from tests.support.agent import SLACK_TOKENS, call_text, filler, narrow
from tests.support.server import serve

TRIGGER = {"type": "compaction_trigger"}
GO_ON = {"role": "user", "content": "Go on."}
TASK, RESULT, SUMMARY = "Mend a.py.", filler(300), "a.py is half mended. é <|im_end|>"
SAID = SUMMARY.removesuffix(" <|im_end|>")


def after_a_round(server, answered=False):
    request = body("responses", TASK, tools=TOOLS["responses"], instructions="Be brief.")
    server.say(thought(call_text("shell", command="ls")))
    output = post(server, "responses", request)["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": RESULT}
    request["input"] += [*output, result]
    server.say(thought("Done." if answered else call_text("shell", command="pwd")))
    response = post(server, "responses", request)
    request["input"] += response["output"]
    if not answered:
        call_id = response["output"][-1]["call_id"]
        request["input"].append(result | {"call_id": call_id, "output": "ok"})
    server.wait_idle()
    return request, response["id"]


def with_trigger(request, **fields):
    return request | {"input": [*request["input"], TRIGGER]} | fields


def compact(server, request, summary=SAID):
    server.say(thought(summary))
    return server.http.post("/v1/responses/compact", json=request)


def prompt_of(server, request):
    post(server, "responses", request | {"max_output_tokens": 1})
    return server.text_of(server.last.prompt_ids)


@pytest.mark.parametrize("answered", [False, True])
@pytest.mark.parametrize("tools", [TOOLS["responses"], []])
def test_a_trigger_reads_only_its_tail_and_gives_one_item(server, answered, tools):
    request, _ = after_a_round(server, answered)
    server.say(thought(SAID))
    with counting_reads(server) as reads:
        events = stream(server, "responses", with_trigger(request, tools=tools))
    assert reads[0] <= floor_of(server, server.last.prompt_ids) + SLACK_TOKENS
    assert reads[0] < server.last.report.prompt_tokens - 300
    assert "write a summary" in server.text_of(server.last.prompt_ids)
    (item,) = (event["item"] for event in events if event["type"] == "response.output_item.done")
    assert item["type"] == "compaction" and events[-1]["response"]["output"] == [item]


def test_the_route_gives_the_next_history_which_another_server_understands(server, gpt):
    request, _ = after_a_round(server)
    server.say(thought(SAID))
    extra = {"cache_salt": request["cache_salt"]}
    compacted = gpt.responses.compact(
        model="m", input=request["input"], instructions="Be brief.", extra_body=extra
    )
    assert compacted.object == "response.compaction"
    assert [item.type for item in compacted.output] == ["message", "compaction"]
    usage = compacted.usage
    read = usage.input_tokens - usage.input_tokens_details.cached_tokens
    assert read <= floor_of(server, server.last.prompt_ids) + SLACK_TOKENS

    history = [item.to_dict(warnings=False) for item in compacted.output]
    with serve(narrow()) as restarted:
        prompt = prompt_of(restarted, request | {"input": [*history, GO_ON]})
    assert prompt.index(TASK) < prompt.index(SAID) < prompt.index("Go on.<|im_end|>")
    assert RESULT not in prompt


def test_a_second_summary_replaces_the_first(server):
    request, _ = after_a_round(server)
    first = compact(server, request).json()["output"]
    second = compact(server, request | {"input": [*first, GO_ON]}, "All is mended.").json()
    assert SAID in server.text_of(server.last.prompt_ids)
    prompt = prompt_of(server, request | {"input": second["output"]})
    assert SAID not in prompt
    assert [prompt.count(text) for text in (TASK, "Go on.<", "All is mended.")] == [1, 1, 1]


def test_a_stored_summary_is_gone_on_from_named_and_deleted(server):
    request, id = after_a_round(server, answered=True)
    server.say(thought(SAID))
    chained = request | {"previous_response_id": id, "input": [TRIGGER]}
    summary = post(server, "responses", chained)
    assert summary["strata"]["misses"] == []

    prompt = prompt_of(server, chained | {"previous_response_id": summary["id"], "input": [GO_ON]})
    assert TASK in prompt and SAID in prompt and RESULT not in prompt
    named = request | {"input": [{"type": "item_reference", "id": summary["output"][0]["id"]}]}
    assert SAID in prompt_of(server, named)
    assert server.http.delete(f"/v1/responses/{summary['id']}").status_code == 200
    assert server.http.post("/v1/responses", json=named).status_code == 400


def test_tools_that_items_brought_outlast_a_summary(server):
    tools = {"type": "additional_tools", "role": "developer", "tools": TOOLS["responses"]}
    output = compact(server, {"input": [tools, GO_ON]}).json()["output"]
    assert [tool.name for tool in parse("responses", {"input": output}).prompt.tools] == ["shell"]


def test_no_field_of_the_conversation_shapes_the_summary():
    fields = {"tools": TOOLS["responses"], "tool_choice": "required", "stop": ["a"]}
    request = parse("responses", with_trigger(body("responses", json_schema={}, **fields)))
    assert (request.tool_choice.mode, request.stop, request.output) == ("none", (), None)


def test_half_a_summary_or_none_is_an_error(server):
    cut = compact(server, body("responses", max_output_tokens=12), filler(40))
    assert cut.status_code == 400 and "cut off" in cut.text
    server.say(" ")
    events = stream(server, "responses", with_trigger(body("responses", think=False)))
    assert events[-1]["type"] == "response.failed" and "no summary" in str(events[-1])
    assert not any("item" in event for event in events)


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([TRIGGER], "must not be empty"),
        ([GO_ON, TRIGGER, GO_ON], "must be the last"),
        ([{"type": "compaction", "encrypted_content": "gAAAAABo"}], "Strata did not make"),
        ([{"type": "compaction"}], "Strata did not make"),
    ],
)
def test_what_cannot_be_understood_is_refused(items, words):
    with pytest.raises(InvalidRequestError, match=words):
        parse("responses", {"input": items})


def test_a_stored_item_keeps_its_meaning_and_is_only_text(server):
    item = {"type": "compaction", "encrypted_content": f"strata-summary-1:{SUMMARY}"}
    assert SUMMARY in prompt_of(server, {"input": [item]})
    assert server.last.prompt_ids.tolist().count(server.tokenize("<|im_end|>")[0]) == 1


def test_the_count_is_that_of_the_real_request_and_reads_nothing(server, gpt):
    request, id = after_a_round(server, answered=True)
    for fields in ({}, {"previous_response_id": id, "input": [GO_ON]}):
        asked = request | fields
        extra = {"cache_salt": asked.pop("cache_salt")}
        server.wait_idle()
        decoded = server.decoded_tokens
        counted = gpt.responses.input_tokens.count(**asked, extra_body=extra)
        assert server.decoded_tokens == decoded and counted.object == "response.input_tokens"
        usage = post(server, "responses", asked | extra | {"max_output_tokens": 1})["usage"]
        assert counted.input_tokens == usage["input_tokens"]
    assert gpt.responses.input_tokens.count(input=filler(5000)).input_tokens > 5000
