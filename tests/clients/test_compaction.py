"""What the real agents' requests for a summary cost, counted in llama.cpp."""

import pytest

from tests.clients import compaction
from tests.clients.agents import isolated
from tests.clients.compaction import summary_text
from tests.clients.test_agents import SHELLS
from tests.support.assets import scripted

# The least that `strata connect` advises.
CONTEXTS = {"claude": 49152, "codex": 32768, "opencode": 32768, "pi": 32768}
MOST_BEYOND_NEW_TOKENS = 1000
# Of a last round and the instructions. A flattened history would count as new text too.
MOST_NEW_TOKENS = 3000
# A heading of the format that each asks for.
FORMATS = {"opencode": "## Relevant Files", "pi": "## Context Needed to Continue"}
# A small context, and the length at which a long answer takes each past its reserve there.
SMALL = {"opencode": (20480, 15300), "pi": (16384, 7100)}


def model():
    return scripted("hybrid", width=128, vocabulary="starcoder")


@pytest.fixture
def work(tmp_path_factory):
    def run(client, context, **options):
        given = model(), context, SHELLS[client], options
        return isolated(compaction.work, client, tmp_path_factory.mktemp("agent"), *given)

    return run


@pytest.fixture
def report(capsys):
    def show(name, entry):
        with capsys.disabled():
            print(f"\n{name}: read {entry['read']} of {entry['prompt']} tokens, {entry['new']} new")

    return show


def summaries_in(requests, count):
    """The requests for them. The agent must have gone on from each, in a shorter prompt."""
    places = [index for index, entry in enumerate(requests) if entry["kind"] == "summary"]
    assert len(places) == count
    for number, index in enumerate(places, 1):
        assert any(summary_text(number) in text for text in requests[index + 1]["texts"])
        assert requests[index + 1]["prompt"] < requests[index - 1]["prompt"]
    return [requests[index] for index in places]


def assert_cheap(entry):
    assert entry["new"] < MOST_NEW_TOKENS
    assert entry["read"] <= entry["new"] + MOST_BEYOND_NEW_TOKENS < entry["prompt"] / 2


@pytest.mark.parametrize(("client", "tokens"), [("claude", 870), ("claude", 1900), ("codex", 870)])
def test_those_that_append_need_no_extension(client, tokens, work, report):
    """Claude Code goes back to an earlier result, so the length of that matters."""
    (summary,) = summaries_in(work(client, CONTEXTS[client], result_tokens=tokens), 1)
    report(f"{client}, with results of {tokens} tokens", summary)
    assert_cheap(summary)


def test_codex_asks_by_a_trigger_where_it_is_told_that_it_can(work, report):
    words = ["-c", 'model_providers.strata.capabilities.remote_compaction="v2"']
    requests = work("codex", CONTEXTS["codex"], words=words)
    (summary,) = summaries_in(requests, 1)
    report("codex, by compaction_trigger", summary)
    assert summary["texts"][-1].startswith("Stop here and write a summary")
    assert_cheap(summary)


@pytest.mark.parametrize("client", FORMATS)
def test_the_extension_spares_the_history_twice_over(client, work, report):
    (own,) = summaries_in(work(client, CONTEXTS[client], extension=False), 1)
    report(f"{client}, without the extension", own)
    first, second = summaries_in(work(client, CONTEXTS[client], summaries=2), 2)
    report(f"{client}, with the extension", first)
    assert_cheap(first)
    assert_cheap(second)
    assert own["read"] > 4 * first["read"]
    assert FORMATS[client] in own["texts"][-1]
    assert first["texts"][-1].endswith(own["texts"][-1][-500:])
    # The newest result is there, though no request had it yet, and the old summary only once.
    assert first["texts"][-2].startswith("round ")
    assert "".join(second["texts"]).count(summary_text(1)) == 1


@pytest.mark.parametrize("client", FORMATS)
def test_a_summary_after_an_answer_is_cheap_too(client, work):
    context, answer_at = SMALL[client]
    requests = work(client, context, answer_at=answer_at)
    kinds = [entry["kind"] for entry in requests]
    index = kinds.index("summary")
    assert kinds[index - 1] == "answer"
    assert_cheap(requests[index])


def test_pi_compacts_a_resumed_session_on_the_cache(tmp_path):
    (summary,) = summaries_in(
        isolated(compaction.resume_pi, "pi", tmp_path, model(), SHELLS["pi"]), 1
    )
    assert_cheap(summary)


def test_opencode_compacts_on_the_cache_after_a_result_that_did_not_fit(tmp_path):
    given = model(), SHELLS["opencode"], 24576, 9000
    (summary,) = summaries_in(
        isolated(compaction.overflow_opencode, "opencode", tmp_path, *given), 1
    )
    assert_cheap(summary)


@pytest.mark.parametrize("fault", ["refusal", "cut"])
@pytest.mark.parametrize("client", FORMATS)
def test_if_the_extension_fails_the_clients_own_way_runs(client, fault, work):
    requests = work(client, SMALL[client][0], fault=fault)
    assert sum(entry["kind"] == "failure" for entry in requests) == (fault == "cut")
    (summary,) = summaries_in([entry for entry in requests if entry["kind"] != "failure"], 1)
    assert "[Tool result]: round 1" in summary["texts"][-1]
