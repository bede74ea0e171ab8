"""A real edit reaches the model, costs no more than it must, and is reported where it is."""

from contextlib import closing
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
from tests.support.cold import TOLERANCE, WITH_IDS, ColdModel
from tests.support.protocols import CHAT, RESPONSES, Result, system, user

START = [system(filler(60)), user(f"Write the notes. {filler(20, 1)}")]


def where(agent, index):
    """How the protocol's body names the message at `index`, for turns of one call and no text."""
    return {
        "chat": f"messages[{index}]",
        "messages": f"messages[{index - 1}]",
        "responses": f"input[{index}]",
    }[agent.protocol.name]


def assert_change(answer, place, words):
    [miss] = [miss for miss in answer.misses if miss["cause"] == "changed"]
    assert (miss["where"], miss["detail"]) == (place, f"{place}, {words}")
    assert "excerpt" not in miss
    reread = sum(miss["tokens"] for miss in answer.misses)
    assert reread == answer.body["strata"]["reread_tokens"]
    if answer.floor_tokens:
        assert reread == answer.read_tokens - answer.floor_tokens


def test_a_changed_user_message_is_read_from_its_start(agent):
    messages, last = agent.loop(START, 3)
    messages[1] = user("Write other notes.")
    answer = agent.ask(messages)
    assert "Write the notes." not in answer.prompt
    assert answer.cached_tokens >= agent.position(answer, "Write other") - SLACK_TOKENS
    assert last.turn.reasoning.strip() not in answer.prompt
    assert_change(answer, where(agent, 1), "user message, changed")
    agent.ask([*messages, answer.turn, *results(answer.turn)]).assert_floor()


def test_a_changed_old_result_reaches_the_model(agent):
    messages, _ = agent.loop(START, 3)
    messages[5] = Result(messages[5].call_id, "[trimmed]")
    answer = agent.ask(messages)
    assert "result 1" not in answer.prompt
    assert answer.cached_tokens >= agent.position(answer, "[trimmed]") - 2 * SLACK_TOKENS
    assert_change(answer, where(agent, 5), "tool result, changed")


@pytest.mark.parametrize("old_reasoning", ["template", "keep"])
@pytest.mark.parametrize("replay", ["dropped", "rewritten", "sent", "cited"])
def test_after_a_redaction_reasoning_returns_only_if_sent_or_cited(
    server_with, protocol, old_reasoning, replay
):
    agent = Agent(server_with(old_reasoning=old_reasoning), protocol)
    messages, _ = agent.loop(START, 1)
    messages[-1] = Result(messages[-1].call_id, "The key is swordfish.")
    turn = agent.ask(messages, say=thought("So it is swordfish.", call_text(path="a"))).turn
    turn = {
        "dropped": forgetful(turn),
        "rewritten": replace(forgetful(turn), reasoning="So it is [redacted]."),
        "sent": replace(turn, seal=None),
        "cited": replace(turn, reasoning=""),
    }[replay]
    messages += [turn, *results(turn)]
    before = agent.ask(messages, max_tokens=1).prompt
    assert before.count("swordfish") == (1 if replay == "rewritten" else 2)

    messages[3] = Result(messages[3].call_id, "[redacted]")
    answer = agent.ask(messages)
    # Chat has no way to cite.
    returns = replay == "sent" or (replay == "cited" and protocol.name != "chat")
    assert answer.prompt.count("swordfish") == returns
    assert ("So it is [redacted]." in answer.prompt) == (replay == "rewritten")
    following = agent.ask([*messages, answer.turn, *results(answer.turn)], max_tokens=1)
    following.assert_floor()
    assert following.prompt.count("swordfish") == returns


@pytest.mark.parametrize("is_sealed", [False, True])
def test_an_edit_of_the_reasoning_alone_reaches_the_model(agent, is_sealed):
    # On Responses the agent sends a summary, which beside an id may be in other words.
    is_sealed &= agent.protocol is not RESPONSES
    messages, _ = agent.loop(START, 1)
    first = agent.ask(messages, say=thought("So it is swordfish.", call_text(path="a")))
    turn = first.turn if is_sealed else forgetful(first.turn)
    messages += [first.turn, *results(turn)]
    for shown in ("So it is [redacted].", "So it is."):
        messages[4] = replace(turn, reasoning=shown)
        answer = agent.ask(messages)
        assert "swordfish" not in answer.prompt and shown in answer.prompt
        assert answer.cached_tokens >= len(first.prompt_ids) - SLACK_TOKENS
        messages += [answer.turn, *results(answer.turn)]
        agent.ask(messages, max_tokens=1).assert_floor()
    assert "[redacted]" not in answer.prompt


def test_the_ids_of_a_turns_other_items_do_not_cite_its_reasoning(server_with):
    agent = Agent(server_with(), RESPONSES)
    first = agent.ask(START, say=thought("So it is swordfish.", call_text(path="a")))
    body = agent.body([START[0], user("[redacted]"), forgetful(first.turn), *results(first.turn)])
    body["input"][2]["id"] = first.body["output"][-1]["id"]
    assert "swordfish" not in agent.send(body).prompt


def test_under_keep_reasoning_that_is_sent_survives_the_edit(server_with, protocol):
    agent = Agent(server_with(old_reasoning="keep"), protocol)
    called = agent.ask(START)
    messages = [*START, called.turn, *results(called.turn)]
    messages += [agent.ask(messages, say=thought("All written.", "Done.")).turn, user("More.")]
    messages[1] = user("Write other notes.")
    prompt = agent.ask(messages).prompt
    assert "Write other notes." in prompt
    assert called.turn.reasoning.strip() in prompt
    # On chat, an answer has no id by which its reasoning could come back.
    if protocol.name != "chat":
        assert "All written.\n</think>\n\nDone.<|im_end|>\n<|im_start|>user\nMore." in prompt


@pytest.mark.parametrize("edit", ["value", "name"])
def test_a_changed_call_follows_the_sampled_reasoning(agent, edit):
    first = agent.ask(START, say=thought("My own plan.", call_text(path="a", content=filler(30))))
    turn = forgetful(first.turn)
    if edit == "value":
        turn, shown = with_arguments(turn, path="b"), call_text(path="b", content=filler(30))
    else:
        turn = replace(turn, calls=(replace(turn.calls[0], name="invalid"),))
        shown = call_text("invalid", path="a", content=filler(30))
    messages = [*START, turn, *results(turn)]
    answer = agent.ask(messages)
    assert thought("My own plan.", shown) + "<|im_end|>" in answer.prompt
    assert answer.cached_tokens >= len(first.prompt_ids)
    assert_change(answer, where(agent, 2), "assistant turn, changed")
    agent.ask([*messages, answer.turn, *results(answer.turn)]).assert_floor()


def test_summary_replaces_the_early_history(agent):
    messages, _ = agent.loop(START, 4)
    answer = agent.ask([START[0], user("Summary of the work so far."), *messages[6:]])
    assert "result 0" not in answer.prompt
    assert "result 3" in answer.prompt
    start = agent.position(answer, "Summary of")
    assert start - SLACK_TOKENS <= answer.cached_tokens <= start
    assert_change(answer, where(agent, 1), "user message, changed")


def test_nothing_leaks_from_another_conversation(server_with, memory):
    agent = Agent(server_with(), CHAT)
    agent.ask([START[0], user(f"Pineapple. {filler(400, 2)}")])
    answer = agent.ask([START[0], user("Another question.")], extra=WITH_IDS)
    assert answer.cached_tokens > 0
    with closing(ColdModel(narrow(memory))) as cold:
        assert cold.error(answer.body) < TOLERANCE


def test_a_removed_tool_leaves_the_prompt(agent):
    messages, _ = agent.loop(START, 2)
    answer = agent.ask(messages, [WRITE_FILE])
    assert GREP["description"] not in answer.prompt
    assert_change(answer, "tools[grep]", "tool, removed")


def test_system_text_changed(agent):
    messages, _ = agent.loop(START, 2)
    answer = agent.ask([system(f"Today is Friday. {START[0].text}"), *messages[1:]])
    assert "Today is Friday." in answer.prompt
    place = "system" if agent.protocol.name == "messages" else where(agent, 0)
    assert_change(answer, place, "system text, changed")


def test_a_conversation_is_no_edit_of_its_title_request(agent):
    agent.ask([system("Give this a title."), START[1]], [], max_tokens=1)
    assert agent.ask(START, max_tokens=1).misses == []


def test_an_answer_with_other_text_is_an_edit(server_with, protocol):
    agent = Agent(server_with(old_reasoning="keep"), protocol)
    first = agent.ask(START, say=thought("Easy.", "It is four."))
    turn = replace(forgetful(first.turn), text=f"It is five. {filler(20)}")
    answer = agent.ask([*START, turn, user("Sure?")])
    assert thought("Easy.", turn.text) in answer.prompt
    assert_change(answer, where(agent, 2), "assistant turn, changed")


def test_an_edit_between_answers_without_ids_is_reported(server_with):
    agent, messages = Agent(server_with(old_reasoning="keep")), [*START]
    for question in (f"And then? {filler(20)}", "Sure?"):
        turn = agent.ask(messages, say=thought("Easy.", filler(20, question))).turn
        messages += [forgetful(turn), user(question)]
    messages[3] = user("Why?")
    assert_change(agent.ask(messages), "messages[3]", "user message, changed")


def test_dropped_old_reasoning_is_reported(server_with):
    agent = Agent(server_with(read_ahead=False, explain_text=True), CHAT)
    messages, _ = agent.loop(START, 2)
    messages += [agent.ask(messages, say=thought("Easy.", "Done.")).turn, user("More.")]
    answer = agent.ask(messages)
    [miss] = [miss for miss in answer.misses if miss["cause"] == "old_reasoning"]
    assert "<tool_call>" in miss["excerpt"]
    assert sum(m["tokens"] for m in answer.misses) == answer.read_tokens - answer.floor_tokens


def test_an_eviction_is_reported(server_with):
    agent = Agent(server_with(cache_ram_mib=2, parallel=1), CHAT)
    messages, last = agent.loop(START, 1)
    for seed in range(8):
        Agent(agent.server).ask([system(filler(600, seed)), START[1]], [], max_tokens=1)
    answer = agent.ask(messages)
    sampled = len(last.prompt_ids) + len(last.reply_ids) - 1
    assert answer.prompt_ids[:sampled] == last.prompt_ids + last.reply_ids[:-1]
    [miss] = answer.misses
    assert (miss["cause"], miss["tokens"]) == ("evicted", sampled - answer.cached_tokens)
    assert f"from token {answer.cached_tokens} on" in miss["detail"]
