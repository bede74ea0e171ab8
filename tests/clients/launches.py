"""What `strata launch` must do with a real agent. `agents.isolated` runs these."""

import json
import re
from pathlib import Path

import psutil

from tests.clients.agents import ALIAS, API_KEY, ARGUMENTS, finish
from tests.clients.session import PROMPT, in_workers, serving, watch
from tests.support.process import wait_for

# Nothing listens there. It stands for the user's usual provider, and for a server of last week.
ELSEWHERE = "http://127.0.0.1:9"
RULE = "Always wear a hat."


def _claude_home():
    variables = {
        "ANTHROPIC_BASE_URL": ELSEWHERE,
        "ANTHROPIC_AUTH_TOKEN": "theirs",
        "ANTHROPIC_MODEL": "claude-opus-4-6",
        "OWN": "setting",
    }
    return {".claude/settings.json": {"env": variables, "model": "opus"}, ".claude/CLAUDE.md": RULE}


def _codex_home():
    configuration = f"""\
model = "gpt-5.5"
model_provider = "theirs"
model_context_window = 1000000
developer_instructions = "{RULE}"
shell_environment_policy.set.OWN = "setting"

[model_providers.theirs]
name = "theirs"
base_url = "{ELSEWHERE}"

[model_providers.strata]
name = "Strata"
base_url = "{ELSEWHERE}"
experimental_bearer_token = "old"
"""
    return {".codex/config.toml": configuration}


def _opencode_home():
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": ELSEWHERE},
        "models": {"big": {}},
    }
    configuration = {
        "$schema": "https://opencode.ai/config.json",
        "model": "theirs/big",
        "small_model": "theirs/big",
        "agent": {"build": {"model": "theirs/big"}},
        "enabled_providers": ["theirs"],
        "provider": {"theirs": provider, "strata": provider},
        "instructions": ["~/rules.md"],
        "plugin": ["./own.js"],
    }
    plugin = 'export const Own = async () => ({"shell.env": (_, {env}) => {env.OWN = "setting"}});'
    return {
        ".config/opencode/opencode.json": configuration,
        ".config/opencode/own.js": plugin,
        "rules.md": RULE,
    }


def _pi_home():
    models = [{"id": "big"}]
    provider = {"baseUrl": ELSEWHERE, "api": "openai-completions", "apiKey": "a", "models": models}
    settings = {
        "defaultProvider": "theirs",
        "defaultModel": "big",
        "shellCommandPrefix": "export OWN=setting",
    }
    return {
        ".pi/agent/models.json": {"providers": {"theirs": provider, "strata": provider}},
        ".pi/agent/settings.json": settings,
        ".pi/agent/AGENTS.md": RULE,
    }


HOMES = {"claude": _claude_home, "codex": _codex_home, "opencode": _opencode_home, "pi": _pi_home}
LISTINGS = {"opencode": ["models"], "pi": ["--list-models"]}


def from_nothing(agent, model):
    """No server runs, and the home folder is empty."""
    folder = Path(agent.home)
    flags, arguments = [model, "--threads", 1, "--alias", ALIAS], [*ARGUMENTS[agent.name], PROMPT]
    output = finish(agent.launch(flags, arguments, in_workers("short_loop", folder.parent)))
    log = Path(re.search("logs to (.*)", output)[1])
    wait_for(lambda: not _processes_of(agent), "the server's end")
    saved = [path.name for path in (folder / ".cache/strata/state").rglob("*") if path.is_file()]
    return {"output": output, "log": log.read_text(), "saved": saved}


def _processes_of(agent):
    everyone = psutil.process_iter(["environ"])
    return [one for one in everyone if (one.info["environ"] or {}).get("HOME") == agent.home]


def with_own_settings(agent, model):
    files = {
        path: content if isinstance(content, str) else json.dumps(content)
        for path, content in HOMES[agent.name]().items()
    }
    for path, text in files.items():
        agent.write(path, text)
    with serving(model) as server:
        requests = watch(server, 1)
        finish(agent.start(server.url, PROMPT))
        flags, listing = ["--url", server.url, "--api-key", API_KEY], LISTINGS.get(agent.name)
        return {
            "results": requests[-1]["results"],
            "prompt": server.text_of(server.last.prompt_ids),
            "changed": [
                path for path in files if Path(agent.home, path).read_text() != files[path]
            ],
            "listing": listing and finish(agent.launch(flags, listing)),
        }


def by_hand(agent, model):
    with serving(model) as server:
        requests = watch(server, 1)
        output = finish(agent.start_by_hand(server.url, PROMPT))
    return {"results": requests[-1]["results"], "output": output}
