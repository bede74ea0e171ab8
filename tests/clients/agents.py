"""Running a real agent, with a home folder of its own and no network."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from tests.clients import install
from tests.support.assets import ROOT
from tests.support.process import STRATA

# Neither may be taken for a variable, a command or a pattern.
API_KEY = "!open $sesame {env:HOME}"
ALIAS = "owner/a \"b\" 'c' $(d) {env:HOME}:Q4 é"

ARGUMENTS = {
    "claude": ["--allowedTools=Bash", "--permission-mode", "default", "-p"],
    "codex": ["exec", "--skip-git-repo-check"],
    "opencode": ["run"],
    "pi": ["-p"],
}
VARIABLES = {
    # Where it is noon. The agents' system texts have the date, so midnight is a real edit.
    "TZ": f"Etc/GMT{time.gmtime().tm_hour - 12:+d}",
    "PI_OFFLINE": "1",
    **{
        f"OPENCODE_DISABLE_{feature}": "1"
        for feature in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    },
}


@dataclass(frozen=True)
class Agent:
    name: str
    executable: str
    node_folder: str
    home: str

    def start(self, url, *words, variables=None):
        """By `strata launch`, on a running server. `words` end the agent's command line."""
        flags = ["--url", url, "--api-key", API_KEY]
        return self.launch(flags, [*ARGUMENTS[self.name], *words], variables)

    def launch(self, flags, arguments, variables=None):
        command = [*STRATA, "launch", self.name, *map(str, flags), "--", *arguments]
        return self.run(command, variables)

    def start_by_hand(self, url, *words, variables=None, extension=True):
        """Set up as `strata connect` says."""
        connect = [*STRATA, "connect", self.name, "--url", url, "--api-key", API_KEY]
        printed = subprocess.run(
            connect, env=self._environment(), capture_output=True, text=True, check=True
        )
        profile = ["--profile", "strata"] if self.name == "codex" else []
        command = [self.name, *profile, *ARGUMENTS[self.name], *words]
        # As the hints say: the first file is on standard output, and a second follows its hint.
        texts = printed.stdout, printed.stderr.splitlines()[-1]
        paths = re.findall(r"~/(\S+\.(?:json|toml))", printed.stderr)
        for path, text in zip(paths, texts, strict=False):
            lists = r'("(?:extensions|plugin)": )\[[^]]*\]'
            self.write(path, text if extension else re.sub(lists, r"\1[]", text))
        if not paths:
            command = ["sh", "-c", 'eval "$0" && exec "$@"', printed.stdout, *command]
        return self.run(command, variables)

    def write(self, path, text):
        file = Path(self.home, path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def run(self, command, variables=None, stdin=subprocess.DEVNULL):
        """In `home`/project."""
        project = Path(self.home, "project")
        project.mkdir(parents=True, exist_ok=True)
        return subprocess.Popen(
            command,
            cwd=project,
            env=self._environment() | (variables or {}),
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _environment(self):
        path = f"{Path(self.executable).parent}:{self.node_folder}:/usr/bin:/bin"
        python_path = os.environ.get("PYTHONPATH", "")
        return {"HOME": self.home, "PATH": path, "PYTHONPATH": python_path, **VARIABLES}


def finish(process):
    """The output of an agent that must succeed."""
    try:
        output = process.communicate(timeout=1800)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def isolated(scenario, name, folder, *arguments):
    """`scenario(agent, *arguments)`, in a network namespace that has only loopback."""
    programs = install.executable(name), install.node_folder(name)
    agent = [name, *map(str, programs), str(folder / "home")]
    outcome = folder / "outcome.json"
    order = [scenario.__module__, scenario.__name__, agent, arguments, outcome]
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    module = [sys.executable, "-m", __name__, json.dumps(order, default=str)]
    subprocess.run([*unshare, *loopback, *module], cwd=ROOT, check=True)
    return json.loads(outcome.read_text())


def _main(module, function, agent, arguments, outcome):
    scenario = getattr(import_module(module), function)
    Path(outcome).write_text(json.dumps(scenario(Agent(*agent), *arguments)))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
