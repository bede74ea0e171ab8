import json

import pytest

from strata.api.archive import Archive
from strata.request import Scope
from tests.api.wire import PATHS, TOOLS, body, floor_of, post, stream, thought
from tests.support.agent import SLACK_TOKENS, call_text

CALL = thought(call_text("shell", command="ls"))


@pytest.fixture
def first(server):
    server.say(CALL)
    request = body("responses", tools=TOOLS["responses"], instructions="Be brief.", cache_salt="s")
    return post(server, "responses", request)


def result_for(response, **fields):
    item = {
        "type": "function_call_output",
        "call_id": response["output"][-1]["call_id"],
        "output": "ok",
    }
    start = {"previous_response_id": response["id"], "cache_salt": "s", "return_token_ids": True}
    return start | {"input": [item]} | fields


def next_round(server, response, **fields):
    server.say(CALL)
    return post(server, "responses", result_for(response, **fields))


def assert_floor(server, response):
    usage = response["usage"]
    read = usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"]
    assert (
        read
        <= floor_of(server, response["prompt_token_ids"]) + SLACK_TOKENS
        < usage["input_tokens"]
    )


def test_bare_results_continue_and_store_only_their_own_turn(server, first, monkeypatch):
    sizes, put = [], server.service.records.put_document

    def measured(scope, name, document, parent=None):
        sizes.append(len(document))
        put(scope, name, document, parent)

    monkeypatch.setattr(server.service.records, "put_document", measured)
    response = first
    for _ in range(4):
        response = next_round(server, response)
        assert_floor(server, response)
    assert sizes[-2] == sizes[0]


def test_deleting_a_parent_spares_its_children(server, first):
    second = next_round(server, first)
    path = f"/v1/responses/{first['id']}"
    assert server.http.get(path).json() == first
    assert server.http.delete(path).json()["deleted"]
    assert server.http.get(path).status_code == server.http.delete(path).status_code == 404
    refused = server.http.post(PATHS["responses"], json=result_for(first))
    assert refused.json()["error"]["code"] == "previous_response_not_found"
    assert_floor(server, next_round(server, second))

    # A new archive remembers nothing, so the chain comes from the store, as after a restart.
    stored = Archive(server.service.records).history(Scope("", "s"), second["id"])
    roles = [message.role for message in stored.messages]
    assert roles == ["user", "assistant", "tool", "assistant"]
    assert json.loads(stored.setup)["instructions"] == "Be brief."


def test_a_turn_goes_with_the_last_response_that_needs_it(server, first):
    def is_kept(response):
        return server.service.records.document(Scope("").key, f"turn:{response['id']}") is not None

    second = next_round(server, first)
    server.http.delete(f"/v1/responses/{first['id']}")
    assert is_kept(first)
    server.http.delete(f"/v1/responses/{second['id']}")
    assert not is_kept(first) and not is_kept(second)


def test_a_new_user_turn_states_its_own_instructions_and_tools(server, first):
    items = [*result_for(first)["input"], {"role": "user", "content": "More"}]
    prompt = server.text_of(next_round(server, first, input=items)["prompt_token_ids"])
    assert "Hello" in prompt
    assert "Be brief." not in prompt
    assert "<tools>" not in prompt


def test_a_streamed_response_is_stored_unless_it_says_otherwise(server):
    kept = stream(server, "responses", body("responses"))[-1]["response"]
    assert server.http.get(f"/v1/responses/{kept['id']}").json() == kept
    unkept = post(server, "responses", body("responses", store=False))
    assert server.http.get(f"/v1/responses/{unkept['id']}").status_code == 404


@pytest.mark.parametrize(
    "fields",
    [{"previous_response_id": None}, {"previous_response_id": "resp_x"}, {"cache_salt": "t"}],
)
def test_a_result_without_its_call_asks_for_the_history(server, first, fields):
    response = server.http.post(PATHS["responses"], json=result_for(first, **fields))
    assert response.status_code == 400
    assert "full history" in response.json()["error"]["message"]


def test_item_references_stand_for_stored_output(server, first):
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    items = [{"role": "user", "content": "Hello"}, *references, *result_for(first)["input"]]
    setup = {"tools": TOOLS["responses"], "instructions": "Be brief.", "previous_response_id": None}
    assert_floor(server, next_round(server, first, input=items, **setup))
    salted = result_for(first, input=items, cache_salt="other", **setup)
    assert "not found" in server.http.post(PATHS["responses"], json=salted).text


def test_a_schema_with_a_huge_number_is_stored(server):
    schema = {"properties": {"n": {"type": "integer", "maximum": 2**64 + 384}}}
    tools = [{"type": "function", "name": "count", "parameters": schema}]
    response = post(server, "responses", body("responses", tools=tools, max_output_tokens=16))
    assert server.http.get(f"/v1/responses/{response['id']}").json()["tools"] == response["tools"]


def test_a_one_off_is_not_stored(server, monkeypatch):
    names = []
    monkeypatch.setattr(server.service.records, "put_document", lambda _, n, *a: names.append(n))
    request = body("responses", tools=TOOLS["responses"], strata_checkpoint=False, max_tokens=1)
    response = post(server, "responses", request)
    server.wait_idle()
    assert (response["store"], names) == (False, [])


def test_an_update_holds_for_the_rest_of_a_chain(server, first):
    update = {"type": "configuration_update", "tools": {"remove": TOOLS["responses"]}}
    server.say(thought("Done."))
    items = [*result_for(first)["input"], update]
    second = post(server, "responses", result_for(first, input=items))
    assert_floor(server, second)
    chained = {"previous_response_id": second["id"], "cache_salt": "s", "tool_choice": "required"}
    request = body("responses", tools=TOOLS["responses"], **chained)
    assert "was removed" in server.http.post(PATHS["responses"], json=request).text
