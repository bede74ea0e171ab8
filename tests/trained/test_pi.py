"""Real pi, configured by `strata connect pi`, with a trained model behind it. No call is forced."""

from tests.clients.agents import isolated
from tests.support.agent import SLACK_TOKENS
from tests.trained.pi_compaction import summaries
from tests.trained.pi_session import write_restart_and_read
from tests.trained.smollm3 import smollm3

SETTINGS = "[server]\nhost = localhost\nport = 7351\n"
# In logits. Rounding moves one by about 0.13 here, and pi's prompt has the date and the folder.
LEAST_LEAD = 0.5


def test_it_writes_and_reads_files_at_the_floor_across_a_restart(tmp_path):
    project = tmp_path / "home/project"
    project.mkdir(parents=True)
    (project / "b.ini").write_text(SETTINGS)
    # Fetched here, since the session has no network.
    smollm3()
    before, after = isolated(write_restart_and_read, "pi", tmp_path)

    for entry in before + after:
        print(entry["read"], entry["floor"], f"{entry['lead']:.2f}", repr(entry["reply"]))
    assert (project / "a.ini").read_text().strip() == "port = 9090"
    assert SETTINGS.strip() in after[-1]["prompt"]
    assert "7351" in after[-1]["reply"]
    assert min(before[0]["lead"], after[0]["lead"]) > LEAST_LEAD
    assert "<think>" not in "".join(entry["reply"] for entry in before + after)
    for entry in before[1:] + after:
        assert entry["read"] <= entry["floor"] + SLACK_TOKENS < before[0]["read"]


def test_its_summary_through_the_extension_names_the_task_and_the_files_as_its_own_does(tmp_path):
    smollm3()
    appended, own = isolated(summaries, "pi", tmp_path)
    for entry in (appended, own):
        print(f"read {entry['read']} of {entry['prompt']} tokens\n{entry['reply']}\n")
    # The reply is the model's words alone: pi adds its lists of files afterwards.
    for entry in (appended, own):
        words = "Original Request", "timeout", "90", "conf/server.ini", "CHANGES.md"
        assert [word for word in words if word not in entry["reply"]] == []
    assert appended["read"] < appended["prompt"] / 4
