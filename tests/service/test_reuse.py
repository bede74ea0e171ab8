"""What clients do to a turn without meaning to change it costs nothing."""

import json
from dataclasses import replace

import pytest

from tests.support.agent import (
    GREP,
    SLACK_TOKENS,
    WRITE_FILE,
    Agent,
    call_text,
    filler,
    forgetful,
    narrow,
    results,
    thought,
    with_arguments,
)
from tests.support.protocols import CHAT, PROTOCOLS, RESPONSES, Result, Text, system, user
from tests.support.server import serve
from tests.support.sweeps import sweep

START = [system(filler(60)), user("Write the notes.")]
TURNS = sweep(12, 40)
CALL = call_text(path="a", content="é")


def assert_continues(first, second):
    second.assert_floor()
    sampled = first.prompt_ids + first.reply_ids[:-1]
    assert second.prompt_ids[: len(sampled)] == sampled


def replay(agent, say, change):
    first = agent.ask(START, say=say)
    turn = change(first.turn)
    assert_continues(first, agent.ask([*START, turn, *results(turn)]))


@pytest.mark.parametrize("reasoning", [None, "", " ", "\nMy  own\nplan. "])
def test_dropped_or_respaced_reasoning_costs_nothing(agent, reasoning):
    said = thought("My own plan.", CALL)
    replay(agent, said, lambda turn: replace(turn, reasoning=reasoning, seal=None))


def test_reasoning_filled_in_where_the_model_wrote_none_costs_nothing(agent):
    replay(agent, thought("", CALL), lambda turn: replace(turn, reasoning="None.", seal=None))


def test_a_summary_in_other_words_costs_nothing(server_with):
    agent = Agent(server_with(), RESPONSES)
    first = agent.ask(START)
    messages = [*START, first.turn, *results(first.turn)]
    body = agent.body(messages)
    body["input"][2] |= {
        "content": None,
        "summary": [{"type": "summary_text", "text": "In short."}],
    }
    assert_continues(first, agent.send(body, messages=messages))


def test_reasoning_under_another_key_costs_nothing(server_with):
    agent = Agent(server_with(), CHAT)
    first = agent.ask(START)
    messages = [*START, first.turn, *results(first.turn)]
    body = agent.body(messages)
    body["messages"][2]["reasoning"] = body["messages"][2].pop("reasoning_content")
    assert_continues(first, agent.send(body, messages=messages))


@pytest.mark.parametrize(
    ("sampled", "replayed"),
    [
        ({}, '{"content": "\\u00e9", "path": "a"}'),
        ({}, '{"path":"a","content":"é","mode":"overwrite"}'),
        ({"timeout": 9000}, '{"path":"a","content":"é","timeout":9e3}'),
        ({"timeout": '"9000"'}, '{"path":"a","content":"é","timeout":9000}'),
    ],
)
def test_respelled_arguments_cost_nothing(agent, sampled, replayed):
    say = thought("Plan.", call_text(path="a", content="é", **sampled))
    replay(agent, say, lambda t: replace(t, calls=(replace(t.calls[0], arguments=replayed),)))


def test_trimmed_text_costs_nothing(agent):
    replay(agent, thought("Plan.", f"Checking:\n{CALL}"), lambda t: replace(t, text="Checking:"))


def test_text_moved_before_the_calls(agent):
    say = thought("Plan.", f"First.\n{CALL}\nThen more.")
    replay(agent, say, lambda turn: replace(forgetful(turn), text="First.\n\nThen more."))


def test_sampled_ids_stay(agent):
    tokenize = agent.server.tokenize
    split = tokenize("Check") + tokenize(" th") + tokenize("e")
    assert len(split) > len(tokenize("Check the"))
    replay(agent, tokenize("Plan.\n</think>\n\n") + split + tokenize(CALL), forgetful)


@pytest.mark.parametrize("rename", [lambda id: id.replace("_", ""), lambda id: "call_0"])
def test_renamed_call_ids_cost_nothing(agent, rename):
    def change(turn):
        return replace(
            forgetful(turn), calls=(replace(turn.calls[0], id=rename(turn.calls[0].id)),)
        )

    replay(agent, None, change)


def test_results_may_come_in_any_order(agent):
    first = agent.ask(START, say=thought("Both.", f"{CALL}\n{call_text('grep', pattern='x')}"))
    in_order = results(first.turn)
    second = agent.ask([*START, first.turn, *reversed(in_order)])
    assert_continues(first, second)
    assert second.prompt.index("done 0") < second.prompt.index("done 1")
    third = agent.ask([*START, first.turn, *in_order, second.turn, *results(second.turn)])
    assert_continues(second, third)


def test_billing_line_is_dropped(agent):
    def start(value):
        return [system(f"x-anthropic-billing-header: cch={value};\n{START[0].text}"), START[1]]

    first = agent.ask(start(1))
    assert "billing" not in first.prompt
    assert_continues(first, agent.ask([*start(2), first.turn, *results(first.turn)]))


@pytest.mark.parametrize("role", ["system", "developer", "user"])
def test_late_message_stays_in_place(agent, role):
    first = agent.ask(START)
    messages = [*START, forgetful(first.turn), *results(first.turn), Text(role, "Mind the tests.")]
    second = agent.ask(messages)
    assert_continues(first, second)
    assert second.prompt.index("Mind the tests.") > second.prompt.index("done 0")
    assert_continues(second, agent.ask([*messages, second.turn, *results(second.turn)]))


def test_system_message_after_an_answer_starts_no_user_turn(server_with, protocol):
    agent = Agent(server_with(read_ahead=False), protocol)
    first = agent.ask(START, say=thought("Easy.", "Done."))
    assert_continues(first, agent.ask([*START, forgetful(first.turn), system("Go on.")]))


def test_tools_may_come_in_any_order(agent):
    shuffled = json.loads(json.dumps(WRITE_FILE, sort_keys=True))
    messages, answer = agent.loop(START, 1)
    for tools in ([GREP, WRITE_FILE], [shuffled, GREP]):
        previous, answer = answer, agent.ask(messages, tools)
        assert_continues(previous, answer)
        messages += [answer.turn, *results(answer.turn)]
    keywords_shuffled = WRITE_FILE | {
        "parameters": dict(reversed(WRITE_FILE["parameters"].items()))
    }
    fresh = agent.ask([START[0], user("Another task.")], [GREP, keywords_shuffled])
    assert fresh.cached_tokens >= agent.position(fresh, "Another task.") - SLACK_TOKENS


def test_a_new_conversation_has_its_own_order_of_properties(agent):
    def judge(*keys):
        schema = {"properties": {key: {"enum": ["x"]} for key in keys}, "required": sorted(keys)}
        return [{"name": "judge", "description": "", "parameters": schema}]

    def written(answer):
        return list(json.loads(answer.turn.calls[0].arguments))

    chats = []
    for keys in (["verdict", "reason"], ["reason", "verdict"]):
        start = [START[0], user(f"Case {len(chats)}.")]
        answer = agent.ask(start, judge(*keys), force="judge")
        assert sorted(keys, key=lambda key: answer.prompt.index(f'"{key}": ')) == keys
        assert written(answer) == keys
        chats.append(([*start, answer.turn, *results(answer.turn)], answer))
    assert "order of a tool's properties" in answer.misses[0]["detail"]
    for messages, first in chats:
        second = agent.ask(messages, judge("reason", "verdict"), force="judge")
        assert_continues(first, second)
        assert written(second) == ["reason", "verdict"]


def test_a_message_after_a_long_result_that_was_answered_does_not_read_it_again(server_with):
    agent = Agent(server_with(), CHAT)
    first = agent.ask(START)
    history = [*START, first.turn, *results(first.turn, filler(1000))]
    agent.ask(history)
    assert agent.ask([*history, user("Sum it up.")]).read_tokens < 60


def test_side_requests_overwrite_nothing(agent):
    messages, first = agent.loop(START, 2)
    agent.ask([system("Name this chat."), START[1]], [], say=thought("Short.", "Notes"))
    sub_agent = agent.ask([START[0], user("Search the code.")])
    assert sub_agent.cached_tokens >= agent.position(sub_agent, "Search the") - SLACK_TOKENS
    assert_continues(first, agent.ask(messages))


def test_the_first_reply_is_continued_after_a_retry(agent):
    first = agent.ask(START, say=thought("First idea.", CALL))
    second = agent.ask(START, say=thought("Second idea.", CALL))
    assert second.read_tokens <= SLACK_TOKENS
    third = agent.ask([*START, forgetful(first.turn), *results(first.turn)])
    assert_continues(first, third)
    assert "Second idea." not in third.prompt


def test_look_alike_answers_are_told_apart_by_what_follows(server_with, protocol):
    agent = Agent(server_with(old_reasoning="keep"), protocol)
    first = agent.ask(START, say=thought("First idea.", "Yes."))
    messages = [*START, forgetful(first.turn), user("Sure?")]
    second = agent.ask(messages, say=thought("Still.", "Quite."))
    agent.ask(START, say=thought("Second idea.", "Yes."))
    assert_continues(second, agent.ask([*messages, forgetful(second.turn), user("Thanks.")]))


@pytest.fixture
def eight_checkpoints(memory):
    """Not shared: the tips of other conversations would rightly keep some of the eight."""
    with serve(narrow(memory), prompt_cache=8) as server:
        yield server


@pytest.mark.parametrize("rounds", ["tool rounds", "user turns"])
def test_few_checkpoints_are_kept_where_they_count(eight_checkpoints, protocol, rounds):
    agent = Agent(eight_checkpoints, protocol)
    messages = [*START]
    if rounds == "tool rounds":
        messages += [agent.ask(messages, say=thought("Hm.", filler(30))).turn, user("Now do it.")]
        messages, _ = agent.loop(
            messages, TURNS, say=thought("Go.", call_text("grep", pattern="x"))
        )
        last_user = 3
    else:
        for number in range(TURNS):
            turn = agent.ask(messages, say=thought("Hm.", f"Answer {number}.")).turn
            messages += [forgetful(turn), user(f"Question {number}: {filler(12)}")]
        agent.ask(messages)
        last_user = len(messages) - 1
    changed = agent.ask([*messages[:last_user], user("A changed question.")])
    assert changed.cached_tokens >= agent.position(changed, "A changed") - SLACK_TOKENS
    fresh = agent.ask([START[0], user("A new chat.")])
    assert fresh.cached_tokens >= agent.position(fresh, "A new chat.") - SLACK_TOKENS


@pytest.mark.parametrize("cut", ["max_tokens", "stop", "half_call", "in_thinking"])
def test_a_cut_off_turn_comes_back_as_the_client_has_it(server_with, protocol, cut):
    agent = Agent(server_with(old_reasoning="keep"), protocol)
    said = thought(f"Long thought. {filler(20)}", f"Partial text HALT more\n{CALL}")
    upto = {"max_tokens": " HALT", "half_call": "<parameter=content", "in_thinking": "\n</think>"}
    if cut == "stop":
        options = {"stop": ["HALT"]}
    else:
        options = {"max_tokens": len(agent.server.tokenize(said[: said.index(upto[cut])]))}
    first = agent.ask(START, say=said, **options)
    turn = replace(forgetful(first.turn), calls=())
    second = agent.ask([*START, turn, user("Go on.")])
    reply = agent.server.text_of(second.prompt_ids[len(first.prompt_ids) :])
    visible = (turn.text or "").strip()
    assert reply.startswith(f"Long thought. {filler(20)}\n</think>\n\n{visible}<|im_end|>")
    assert second.cached_tokens >= len(first.prompt_ids)
    assert bool(visible) == (cut != "in_thinking")
    assert ("HALT" in visible) == (cut == "half_call")


def test_a_cut_off_answer_is_continued_after_its_thinking(server_with):
    agent, said = Agent(server_with()), thought("Long thought.", filler(40))
    first = agent.ask(START, say=said, max_tokens=30)
    second = agent.ask([*START, forgetful(first.turn)], say=" and so on.")
    assert second.prompt_ids == first.prompt_ids + first.reply_ids
    assert (second.read_tokens, second.turn.text) == (1, " and so on.")
    assert agent.ask([*START, first.turn], max_tokens=1).prompt_ids == second.prompt_ids
    edited = agent.ask([*START, replace(first.turn, reasoning="Brief.")], max_tokens=1)
    assert edited.prompt.endswith(thought("<think>\nBrief.", first.turn.text))


def test_a_conversation_keeps_its_cache_across_protocols(server_with):
    messages, previous = [*START], None
    for protocol in (*PROTOCOLS, CHAT):
        answer = Agent(server_with(), protocol, salt="travelling").ask(messages)
        if previous:
            assert_continues(previous, answer)
        previous = answer
        messages += [answer.turn, Result(answer.turn.calls[0].id, f"by {protocol.name}")]


def test_a_default_that_differs_is_an_edit(agent):
    first = agent.ask(START, say=thought("Plan.", CALL))
    turn = with_arguments(first.turn, mode="append")
    assert "append" in agent.ask([*START, turn, *results(turn)]).prompt
