"""How each agent takes a configuration for one run, on top of the user's own files."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass

from strata.cli import recipes
from strata.cli.recipes import EXTENSIONS, Server, own_file
from strata.errors import StartupError


@dataclass(frozen=True)
class Invocation:
    # They go before the user's. Any user of the machine can read them, so they hold no key.
    arguments: list[str]
    variables: dict[str, str]


def _claude(server: Server) -> Invocation:
    variables = {name: str(value) for name, value in recipes.claude(server).values.items()}
    # Of an API key, Claude Code would first ask whether to use it, and advise against that.
    variables |= {"ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": server.api_key}
    settings = {
        # The user's settings beat the process's variables, and these beat those.
        "env": variables,
        # A full id, such as claude-opus-4-6, would bring a larger context and a longer prompt.
        "availableModels": [variables["ANTHROPIC_MODEL"], *(m.name for m in server.models[1:])],
        # It needs one of Anthropic's models.
        "permissions": {"disableAutoMode": "disable"},
    }
    return Invocation(["--settings", str(own_file("claude", settings))], variables)


def _codex(server: Server) -> Invocation:
    variable = "STRATA_CODEX_KEY"
    settings = recipes.codex_settings(server) | {"model_providers.strata.env_key": variable}
    overrides = [f"--config={name}={recipes.toml(value)}" for name, value in settings.items()]
    # Its shared background process could not take these, and Codex would warn of that.
    return Invocation(["--no-daemon", *overrides], {variable: server.api_key})


def _opencode(server: Server) -> Invocation:
    variable, plugins = "OPENCODE_CONFIG_CONTENT", ["opencode-launch.js", "opencode.js"]
    try:
        content = recipes.opencode_json(server, plugins, os.environ.get(variable) or "{}")
    except (AttributeError, TypeError, ValueError):
        raise StartupError(f"{variable} must be opencode's settings as plain JSON") from None
    # Before it loads any plugin, opencode asks npm's registry, and offline retries for 70 seconds.
    # npm reads the name in any case. In this one, our plugin knows it and removes it again.
    return Invocation([], {variable: content, "npm_config_Fetch_Retries": "0"})


def _pi(server: Server) -> Invocation:
    given = {"provider": recipes.pi_provider(server), "settings": recipes.pi_settings(server)}
    extensions = [word for name in ("pi-launch.js", "pi.js") for word in ("-e", EXTENSIONS / name)]
    arguments = [*map(str, extensions), "--model", f"strata/{server.models[0].name}"]
    return Invocation(arguments, {"STRATA_PI": json.dumps(given)})


@dataclass(frozen=True)
class Agent:
    invocation: Callable[[Server], Invocation]
    npm_package: str


AGENTS = {
    "claude": Agent(_claude, "@anthropic-ai/claude-code"),
    "codex": Agent(_codex, "@openai/codex"),
    "opencode": Agent(_opencode, "opencode-ai"),
    "pi": Agent(_pi, "@earendil-works/pi-coding-agent"),
}
