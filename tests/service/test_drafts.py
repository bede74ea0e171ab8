"""Drafts change only the speed."""

import json

import pytest

from strata.engine.drafts.costs import LearnedCurve
from tests.support.agent import TOOLS, Agent, narrow
from tests.support.assets import scripted
from tests.support.cold import TOLERANCE, WITH_IDS, ColdModel
from tests.support.drafts import dictate_drafts, evaluate_every_proposal
from tests.support.protocols import CHAT, Result, user
from tests.support.replies import every_logprob
from tests.support.server import serve

TASK = [user("Keep notes.")]
FIELDS = {
    "plain": {},
    "grammar": {"tool_choice": "required"},
    "budget": {"reasoning_budget_tokens": 9},
    "stop": {"stop": ["notes.t"], "tool_choice": "none"},
    "penalties": {"presence_penalty": 1.5, "repeat_penalty": 1.1},
    "limit": {"max_tokens": 17},
}


@pytest.fixture
def agent(server_with):
    return Agent(server_with(spec_type="auto"))


def sampled(agent, fields, **more):
    answer = agent.ask(TASK, extra={"temperature": 0} | fields | more)
    return answer, agent.server.last


@pytest.mark.parametrize("fields", FIELDS.values(), ids=FIELDS)
def test_the_tokens_are_those_sampled_without_drafts(agent, fields, monkeypatch):
    with monkeypatch.context() as without:
        without.setattr("strata.engine.drafts.sources.Source.propose", lambda *_: ([], []))
        plain, _ = sampled(agent, fields, logprobs=True, top_logprobs=2)
    entries = every_logprob(plain.body["choices"][0])
    gaps = [a["logprob"] - b["logprob"] for a, b in (e["top_logprobs"] for e in entries)]
    clear = next((n for n, gap in enumerate(gaps) if gap < TOLERANCE), None)
    for wrong_share in (0, 0.3, 1):
        truth = plain.prompt_ids + plain.reply_ids
        dictate_drafts(monkeypatch, lambda _, truth=truth: truth, wrong_share=wrong_share)
        answer, finished = sampled(Agent(agent.server), fields)
        assert answer.reply_ids[:clear] == plain.reply_ids[:clear]
        assert finished.drafted_tokens > 0
        assert (finished.accepted_tokens > 0) == (wrong_share < 1)


def test_a_loop_reads_the_floor_and_has_a_cold_reads_logprobs(agent, memory, monkeypatch):
    evaluate_every_proposal(monkeypatch)
    messages, answers = TASK, []
    for seed in range(3):
        answers.append(answer := agent.ask(messages, extra=WITH_IDS | {"seed": seed}))
        messages = [*messages, answer.turn, Result(answer.turn.calls[0].id, "Written.")]
    for answer in answers[1:]:
        answer.assert_floor()
        assert 0 < answer.body["timings"]["draft_n_accepted"] < answer.body["timings"]["draft_n"]
    cold = ColdModel(narrow(memory))
    assert cold.error(*(answer.body for answer in answers)) < TOLERANCE
    cold.close()


def test_a_seeded_request_repeats_itself_whatever_was_learned(agent, monkeypatch):
    first = agent.ask(TASK, extra={"seed": 1})
    messages = [*TASK, first.turn, Result(first.turn.calls[0].id, "Written.")]
    seen = []
    for pass_seconds in (lambda extra: 1, lambda extra: 1 + 10 * extra):

        def note(curve, number, new, real=LearnedCurve.note, of=pass_seconds):
            real(curve, number, new._replace(seconds=of(new.extra_tokens)))

        with monkeypatch.context() as patched:
            patched.setattr(LearnedCurve, "note", note)
            agent.ask(messages)
            body = agent.ask(messages, extra=WITH_IDS | {"seed": 2}).body
        seen.append((body["choices"][0]["logprobs"], body["timings"]["draft_n"]))
    assert seen[0] == seen[1]
    assert seen[0][1] > 0


def test_what_a_grammar_forces_is_drafted(agent, monkeypatch):
    evaluate_every_proposal(monkeypatch)
    fields = {"grammar": 'root ::= "Nobody has written these very words in any prompt before."'}
    answer = agent.ask(TASK, [], extra=fields | {"enable_thinking": False})
    assert answer.turn.text == "Nobody has written these very words in any prompt before."
    timings = answer.body["timings"]
    assert timings["draft_n_accepted"] >= len(answer.reply_ids) - 4


def test_a_file_is_drafted_as_json_arguments_spell_it(monkeypatch):
    evaluate_every_proposal(monkeypatch)
    file = "".join(
        f'{word} = "{word[::-1]}"\n' for word in ["one", "two", "three", "four", "five", "six"]
    )
    arguments = json.dumps({"path": "a", "content": file})
    with serve(scripted("attention", template="Qwen-Qwen3-0.6B"), spec_type="auto") as server:
        call = f'<tool_call>\n{{"name": "write_file", "arguments": {arguments}}}\n</tool_call>'
        server.say(call)
        body = CHAT.body([user(file)], TOOLS) | {"enable_thinking": False}
        server.http.post(CHAT.path, json=body).raise_for_status()
        assert server.last.accepted_tokens >= len(server.tokenize(json.dumps(file))) - 2


def test_drafts_show_in_the_log_the_pages_data_and_the_metrics(monkeypatch, caplog):
    evaluate_every_proposal(monkeypatch)
    caplog.set_level("INFO")
    with serve(scripted(), spec_type="auto") as server:
        timings = server.http.post(CHAT.path, json=CHAT.body(TASK, TOOLS)).json()["timings"]
        drafted, accepted = timings["draft_n"], timings["draft_n_accepted"]
        assert drafted > accepted > 0
        assert f" drafted={drafted} accepted={accepted}" in caplog.text
        [view] = server.http.get("/strata/requests").json()["requests"]
        assert (view["drafted_tokens"], view["accepted_tokens"]) == (drafted, accepted)
        metrics = server.http.get("/metrics").text
        assert f"strata_drafted_tokens_total {drafted}.0" in metrics
        assert f"strata_accepted_tokens_total {accepted}.0" in metrics


def test_a_forced_text_far_longer_than_the_reply_is_served(agent, monkeypatch):
    evaluate_every_proposal(monkeypatch)
    fields = {"grammar": 'root ::= "one two "{20000}', "enable_thinking": False}
    assert agent.ask(TASK, [], max_tokens=20, extra=fields).turn.text.startswith("one two one two")
