"""What `strata launch` must do with a real agent. `agents.isolated` runs these."""

import json
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil

from tests.clients.agents import ALIAS, API_KEY, ARGUMENTS, finish
from tests.clients.session import PROMPT, in_workers, serving, watch
from tests.support.process import PATIENCE_SECONDS, launch, wait_for

# Nothing listens there. It stands for the user's usual provider or proxy, and for an old server.
ELSEWHERE = "http://127.0.0.1:9"
# Or opencode, which asks npm before it loads a plugin, waits for a minute.
NO_RETRIES = {"npm_config_fetch_retries": "0"}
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
    log = _log_at_the_end(agent, output)
    saved = [path.name for path in (folder / ".cache/strata/state").rglob("*") if path.is_file()]
    return {"output": output, "log": log, "saved": saved}


def two_at_once(agent, model, node_folder):
    """Both are in their tool loops when one gets Ctrl-C, and then the other a SIGKILL."""
    agent, variables = (
        replace(agent, node_folder=node_folder),
        in_workers("short_loop", Path(agent.home).parent),
    )
    tasks = "endless task 1", "endless task 2"
    first, second = (
        agent.launch([model, "--threads", 1], [*ARGUMENTS[agent.name], task], variables)
        for task in tasks
    )
    log = Path(agent.home, ".local/state/strata/port-8080/server.log")

    def rounds(task):
        return log.read_text().count(task) if log.exists() else 0

    try:
        wait_for(lambda: all(map(rounds, tasks)), "both loops")
        first.send_signal(signal.SIGINT)
        first.communicate(timeout=PATIENCE_SECONDS)
        before = rounds(tasks[1])
        wait_for(lambda: rounds(tasks[1]) > before + 2, "the other's rounds")
    finally:
        first.kill()
        second.kill()
    wait_for(lambda: not _processes_of(agent), "every process to end")
    return log.read_text()


def _log_at_the_end(agent, output):
    wait_for(lambda: not _processes_of(agent), "the server's end")
    return Path(re.search("logs to (.*)", output)[1]).read_text()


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
        proxy = dict.fromkeys(("HTTP_PROXY", "http_proxy"), ELSEWHERE)
        finish(agent.start(server.url, PROMPT, variables=proxy))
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
        output = finish(agent.start_by_hand(server.url, PROMPT, variables=NO_RETRIES))
    return {"results": requests[-1]["results"], "output": output}


def small_tasks(agent, model):
    """Gives the log of a server with two models."""
    small = shutil.copy(model, Path(agent.home).parent / "small.gguf")
    flags = [model, "--small-model", small, "--threads", 1]
    variables = in_workers("short_loop", small.parent)
    output = finish(agent.launch(flags, [*ARGUMENTS[agent.name], PROMPT], variables))
    return _log_at_the_end(agent, output)


def built_in_provider(agent, model, is_router):
    """pi has only the server's address. Gives its list of models, and the server's log."""
    folder, names = Path(agent.home).parent, ["large", "small"] if is_router else ["large"]
    (folder / "models").mkdir()
    files = [shutil.copy(model, folder / f"models/{name}.gguf") for name in names]
    served = f"--models-dir={folder / 'models'}" if is_router else files[0]
    flags = "--threads", 1, "--ctx-size", 32768, "--api-key", "sesame"
    with launch(
        served, *flags, cache_dir=folder / "cache", env=in_workers("short_loop", folder)
    ) as server:
        variables = {"LLAMA_BASE_URL": server.url, "LLAMA_API_KEY": "sesame"}
        # Its print mode uses the list that it fetched at an earlier start.
        online = ["env", "-u", "PI_OFFLINE", "pi", "--mode", "rpc"]
        store = Path(agent.home, ".pi/agent/models-store.json")
        with agent.run(online, variables, stdin=subprocess.PIPE):
            wait_for(lambda: store.exists() and "large" in store.read_text(), "pi's list", 60)
        listing = finish(agent.run(["pi", "--list-models"], variables))
        for name in names:
            finish(agent.run(["pi", "--model", f"llama.cpp/{name}", "-p", PROMPT], variables))
        assert server.stop() == 0
    return listing, server.log
