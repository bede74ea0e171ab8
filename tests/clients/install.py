"""Pinned copies of the real agents, installed once under the git-ignored .cache/."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.assets import CACHE
from tests.support.programs import program, unavailable

FOLDER = CACHE / "clients"
# The Python SDK bundles Claude Code.
CLAUDE = "claude-agent-sdk==0.2.205"
NPM_PACKAGES = {
    "codex": "@openai/codex@0.177.3",
    "opencode": "opencode-ai@1.19.5",
    "pi": "@earendil-works/pi-coding-agent@1.10.0",
}
PI_NODE_MAJOR = 22


def executable(client):
    if client == "claude":
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", CLAUDE, "--target"]
        return _installed(CLAUDE, pip) / "claude_agent_sdk" / "_bundled" / "claude"
    package = NPM_PACKAGES[client]
    npm = [program("npm"), "install", "--no-audit", "--no-fund", package, "--prefix"]
    return _installed(package, npm) / "node_modules" / ".bin" / client


def node_folder(client):
    """Where a Node.js that is new enough for this client is."""
    node = program("node")
    version = subprocess.check_output([node, "--version"], text=True)
    if client != "pi" or int(version[1:].partition(".")[0]) >= PI_NODE_MAJOR:
        return Path(node).parent
    return from_conda_forge(f"nodejs={PI_NODE_MAJOR}")


def from_conda_forge(*packages):
    """The folder of programs of an environment with these packages."""
    if not shutil.which("micromamba"):
        unavailable(f"micromamba is needed to install {', '.join(packages)}")
    create = ["micromamba", "create", "--quiet", "-y", "-c", "conda-forge", *packages, "-p"]
    return _installed(packages[0], create) / "bin"


def _installed(package, command):
    folder = FOLDER / package.rpartition("/")[2].replace("=", "-").replace("@", "-")
    done = folder / ".installed"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        FOLDER.mkdir(parents=True, exist_ok=True)
        subprocess.run([*command, folder], check=True, timeout=900)
        done.touch()
    return folder
