"""What `strata connect` prints on Windows, in a real PowerShell."""

import json
import subprocess
import sys

from strata.cli.shells import SHELLS
from tests.cli.test_connect import ODD_NAME, answering, listening
from tests.clients import install
from tests.support.process import environment


def documented_line(folder, strata=f"& '{sys.executable}' -m strata", **answer):
    """With a stub for Claude Code, which prints its model's name."""
    python = f"& '{sys.executable}'"
    stub = f"""{python} -c 'import json, os; print(json.dumps(os.getenv("ANTHROPIC_MODEL")))'"""
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    programs = install.from_conda_forge("powershell")
    variables = {"HOME": str(folder), "DOTNET_ROOT": str(programs.parent / "lib/dotnet")}
    with listening(**answer) as mock, answering(mock):
        connect = f"{strata} connect claude --shell powershell --port {mock.server_port}"
        line = SHELLS["powershell"].usage.format(connect, stub)
        return subprocess.run(
            [programs / "pwsh", "-NoProfile", "-Command", line],
            env=environment(variables | quiet),
            capture_output=True,
            text=True,
        )


def test_a_name_is_text(tmp_path):
    done = documented_line(tmp_path, name=ODD_NAME)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ODD_NAME


def test_a_failure_ends_the_line(tmp_path):
    done = documented_line(tmp_path, statuses=[401])
    assert (done.returncode, done.stdout) == (1, "")
    assert "strata connect failed" in done.stderr


def test_a_wrong_path_starts_nothing(tmp_path):
    assert documented_line(tmp_path, strata="./nowhere/strata").stdout == ""
