"""Real pi, configured by `strata connect pi`, with a trained model behind it."""

import json
import subprocess
import sys

from tests.clients import install
from tests.clients.session import isolated
from tests.support.agent import SLACK_TOKENS
from tests.support.assets import ROOT
from tests.trained.smollm3 import smollm3

SETTINGS = "[server]\nhost = localhost\nport = {}\n"


def test_it_reads_and_edits_a_file_at_the_floor_across_a_restart(tmp_path):
    file = tmp_path / "project" / "a.ini"
    file.parent.mkdir()
    file.write_text(SETTINGS.format(8080))
    # Fetched here, since the session has no network.
    smollm3()
    arguments = install.executable("pi"), install.node_folder("pi"), tmp_path
    module = sys.executable, "-m", "tests.trained.pi_session"
    subprocess.run(isolated(*module, *arguments), cwd=ROOT, check=True)

    before, after = json.loads((tmp_path / "rounds.json").read_text())
    for entry in before + after:
        print(entry["read"], entry["floor"], repr(entry["reply"]))
    assert SETTINGS.format(8080).strip() in before[-1]["prompt"]
    assert file.read_text() == SETTINGS.format(9090)
    assert "<think>" not in "".join(entry["reply"] for entry in before + after)
    for entry in before[1:] + after:
        assert entry["read"] <= entry["floor"] + SLACK_TOKENS < before[0]["read"]
