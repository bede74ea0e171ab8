"""Each client's configuration for a server, with its reserves fitted to the context.

It adds to the user's own: nothing here turns off another provider, or a plugin.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from hashlib import blake2b
from pathlib import Path
from tempfile import NamedTemporaryFile

from platformdirs import user_state_path

from strata.store.folders import make_private_folder

EXTENSIONS = Path(__file__).parent / "extensions"
# The bounds on a reply, which clients set aside.
_MOST_OUTPUT_TOKENS, _LEAST_OUTPUT_TOKENS = 16384, 4096
# The least room for a conversation, below which a client compacts every few rounds.
_WORK_TOKENS = 8192
# pi keeps the first free of any reply. The others are its defaults, made for large contexts.
_PI_MARGIN_TOKENS, _PI_RESERVE_TOKENS, _PI_RECENT_TOKENS = 4096, 16384, 20000
# Waits double from 0.2 s in Codex and from 2 s in pi, so these outlast a restart of two minutes.
_CODEX_RETRIES, _PI_RETRIES = 10, 6
# Claude Code takes such a name for one of Anthropic's models, and assumes that model's context.
_CLAUDE_NAME = re.compile("claude|^(haiku|sonnet|opus|opusplan|fable|best|default)$", re.IGNORECASE)
_CLAUDE_LEAST_WINDOW = 100_000
# Any of these in the user's shell would beat the base URL.
_CLAUDE_CLOUDS = "BEDROCK VERTEX FOUNDRY MANTLE ANTHROPIC_AWS ANTHROPIC_GOOGLE_CLOUD"


@dataclass(frozen=True)
class Model:
    name: str
    context_tokens: int
    # Of its input: text, and maybe image.
    modalities: list[str]
    # Depends on the client, so `Client.fitted` sets it.
    output_tokens: int = 0


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str
    # The first is the one to work with.
    models: list[Model]
    # The name of the one for titles and the like.
    small_model: str


@dataclass(frozen=True)
class Variables:
    """A configuration for the user's shell."""

    values: dict[str, object]
    command: str
    note: str


@dataclass(frozen=True)
class File:
    hint: str
    text: str


def own_folder(name: str) -> Path:
    make_private_folder(folder := user_state_path("strata") / name)
    return folder


def own_file(client: str, content: object) -> Path:
    """JSON that only this user can read. Its name is its digest, so it never changes in use."""
    data, folder = json.dumps(content).encode(), own_folder("clients")
    path = folder / f"{client}-{blake2b(data, digest_size=8).hexdigest()}.json"
    if not path.exists():
        with NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(data)
        Path(file.name).replace(path)
    return path


def claude(server: Server) -> Variables:
    model = server.models[0]
    name, small_name = model.name, server.small_model
    # Only a server with one model answers to any name.
    if len(server.models) == 1 and _CLAUDE_NAME.search(name):
        name = small_name = "strata"
    values: dict[str, object] = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": server.api_key,
        "ANTHROPIC_MODEL": name,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": small_name,
        **{f"ANTHROPIC_DEFAULT_{family}_MODEL": name for family in ("SONNET", "OPUS", "FABLE")},
        "CLAUDE_CODE_SUBAGENT_MODEL": name,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": model.context_tokens,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": model.output_tokens,
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": 1,
        **{f"CLAUDE_CODE_USE_{cloud}": 0 for cloud in _CLAUDE_CLOUDS.split()},
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
    }
    # The only bound that also holds under a full id of Anthropic's, such as claude-opus-4-6.
    values["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = max(_CLAUDE_LEAST_WINDOW, model.context_tokens)
    return Variables(values, "claude", "Use any permission mode but auto.")


def toml(value: object) -> str:
    if isinstance(value, int):
        return str(value)
    escaped = re.sub(r'[^ -~]|["\\]', lambda match: f"\\U{ord(match[0]):08X}", str(value))
    return f'"{escaped}"'


def _codex_metadata(model: Model, priority: int) -> dict[str, object]:
    efforts = ("none", "low", "medium", "high")
    return {
        "slug": model.name,
        "display_name": model.name,
        "priority": priority,
        "visibility": "list",
        "supported_in_api": True,
        "context_window": model.context_tokens,
        # This also bounds a window that the user has set for another model.
        "max_context_window": model.context_tokens,
        "auto_compact_token_limit": model.context_tokens - model.output_tokens,
        "input_modalities": model.modalities,
        "supported_reasoning_levels": [{"effort": name, "description": ""} for name in efforts],
        "support_verbosity": False,
        "shell_type": "unified_exec",
        "experimental_supported_tools": [],
        "truncation_policy": {"mode": "bytes", "limit": 10_000},
        # Codex takes no metadata without instructions, and then leaves out its own.
        "base_instructions": (EXTENSIONS / "codex.md").read_text("utf-8"),
    }


def codex_settings(server: Server) -> dict[str, object]:
    """All but the key."""
    catalog = [_codex_metadata(model, index) for index, model in enumerate(server.models)]
    return {
        "model": server.models[0].name,
        "model_provider": "strata",
        "model_catalog_json": own_file("codex", {"models": catalog}),
        "web_search": "disabled",
        "model_providers.strata.name": "Strata",
        "model_providers.strata.base_url": f"{server.url}/v1",
        "model_providers.strata.wire_api": "responses",
        "model_providers.strata.stream_max_retries": _CODEX_RETRIES,
    }


def codex(server: Server) -> File:
    key = {"model_providers.strata.experimental_bearer_token": server.api_key}
    return File(
        "Save this as ~/.codex/strata.config.toml, and run: codex --profile strata",
        "\n".join(f"{k} = {toml(v)}" for k, v in (codex_settings(server) | key).items()),
    )


def _opencode_model(model: Model) -> dict[str, object]:
    limit = {"context": model.context_tokens, "output": model.output_tokens}
    entry: dict[str, object] = {"reasoning": True, "tool_call": True, "limit": limit}
    if "image" in model.modalities:
        modalities = {"input": ["text", "image"], "output": ["text"]}
        entry |= {"attachment": True, "modalities": modalities}
    return entry


def opencode_json(server: Server, plugins: list[str], theirs: str = "{}") -> str:
    """On top of `theirs`, which is JSON too."""
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": server.api_key},
        "models": {model.name: _opencode_model(model) for model in server.models},
    }
    settings = json.loads(theirs)
    settings["model"] = f"strata/{server.models[0].name}"
    settings["small_model"] = f"strata/{server.small_model}"
    settings.setdefault("plugin", []).extend((EXTENSIONS / name).as_uri() for name in plugins)
    settings.setdefault("provider", {})["strata"] = provider
    # Before it parses the text, opencode replaces {env:NAME} and {file:PATH}.
    return re.sub(
        r"\{(?=((?:env|file):[^}]*\}))",
        lambda match: "{" if match[1] in theirs else r"\u007b",
        json.dumps(settings, indent=2),
    )


def opencode(server: Server) -> File:
    hint = "Add this to ~/.config/opencode/opencode.json. The plugin makes a compaction cheap."
    return File(hint, opencode_json(server, ["opencode.js"]))


def pi_provider(server: Server) -> dict[str, object]:
    models = [
        {
            "id": model.name,
            "reasoning": True,
            # Otherwise pi sends nothing for "off", and the template's default is to think.
            "thinkingLevelMap": {"off": "none"},
            "input": model.modalities,
            "contextWindow": model.context_tokens,
            "maxTokens": model.output_tokens,
        }
        for model in server.models
    ]
    return {
        "baseUrl": f"{server.url}/v1",
        "api": "openai-completions",
        # pi takes $NAME for a variable, and !TEXT for a command to run.
        "apiKey": re.sub(r"\$|^!", r"$\g<0>", server.api_key),
        "models": models,
    }


def _pi_reserves(model: Model) -> dict[str, int]:
    reserve = min(_PI_RESERVE_TOKENS, model.output_tokens + _PI_MARGIN_TOKENS)
    # What a compaction keeps has to leave room, or the next follows at once. pi counts it as four
    # characters a token, so a list of numbers is up to four times as long as pi thinks.
    recent = min(_PI_RECENT_TOKENS, max(0, model.context_tokens - reserve) // 5)
    return {"reserveTokens": reserve, "keepRecentTokens": recent}


def pi_settings(server: Server) -> dict[str, object]:
    reserves = {f"strata/{model.name}": _pi_reserves(model) for model in server.models}
    return {
        "defaultProvider": "strata",
        "defaultModel": server.models[0].name,
        "compaction": {"modelOverrides": reserves},
        "retry": {"maxRetries": _PI_RETRIES},
        "extensions": [str(EXTENSIONS / "pi.js")],
    }


def pi(server: Server) -> File:
    return File(
        "Add this to ~/.pi/agent/models.json.\n"
        "And add the next line to ~/.pi/agent/settings.json. "
        f"The extension makes a compaction cheap.\n{json.dumps(pi_settings(server))}",
        json.dumps({"providers": {"strata": pi_provider(server)}}, indent=2),
    )


def open_webui(server: Server) -> Variables:
    values: dict[str, object] = {
        "OPENAI_API_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": server.api_key,
    }
    if server.small_model != server.models[0].name:
        values["TASK_MODEL_EXTERNAL"] = server.small_model
    note = (
        "Or enter the URL and key under Admin Settings, Connections. "
        f"The context holds {server.models[0].context_tokens} tokens."
    )
    return Variables(values, "open-webui serve --port 3000", note)


@dataclass(frozen=True)
class Client:
    recipe: Callable[[Server], Variables | File]
    # A first request's instructions and tools, rounded up. `make test-clients` checks these.
    prompt_tokens: int = 0
    # What it keeps free besides a reply, whatever its configuration says.
    margin_tokens: int = 0
    has_small_tasks: bool = True

    @property
    def least_context_tokens(self) -> int:
        if not self.prompt_tokens:
            return 0
        return self.prompt_tokens + self.margin_tokens + _WORK_TOKENS + _LEAST_OUTPUT_TOKENS

    def fitted(self, model: Model) -> Model:
        spare_tokens = max(0, model.context_tokens - self.least_context_tokens)
        limits = _MOST_OUTPUT_TOKENS, model.context_tokens // 4, _LEAST_OUTPUT_TOKENS + spare_tokens
        return replace(model, output_tokens=min(limits))


CLIENTS = {
    "claude": Client(claude, 15_000, 13_000),
    "codex": Client(codex, 8_000, has_small_tasks=False),
    "opencode": Client(opencode, 9_000),
    "pi": Client(pi, 2_000, _PI_MARGIN_TOKENS, has_small_tasks=False),
    "open-webui": Client(open_webui),
}
