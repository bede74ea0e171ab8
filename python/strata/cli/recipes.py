"""Each client's configuration for a server, with its reserves fitted to the context."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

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
class Server:
    url: str
    api_key: str
    model: str
    context_tokens: int
    # Of its input: text, and maybe image.
    modalities: list[str]


@dataclass(frozen=True)
class Variables:
    """A configuration for the user's shell."""

    values: dict[str, object]
    command: str
    note: str


@dataclass(frozen=True)
class File:
    path: str
    text: str
    note: str = ""


def claude(server: Server, output_tokens: int) -> Variables:
    model = "strata" if _CLAUDE_NAME.search(server.model) else server.model
    families = ("HAIKU", "SONNET", "OPUS", "FABLE")
    values: dict[str, object] = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": server.api_key,
        "ANTHROPIC_MODEL": model,
        **{f"ANTHROPIC_DEFAULT_{family}_MODEL": model for family in families},
        "CLAUDE_CODE_SUBAGENT_MODEL": model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context_tokens,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": output_tokens,
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": 1,
        **{f"CLAUDE_CODE_USE_{cloud}": 0 for cloud in _CLAUDE_CLOUDS.split()},
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "DISABLE_TELEMETRY": 1,
        "DISABLE_ERROR_REPORTING": 1,
        "DISABLE_AUTOUPDATER": 1,
    }
    # The only bound that also holds under a full id of Anthropic's, such as claude-opus-4-6.
    values["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = max(_CLAUDE_LEAST_WINDOW, server.context_tokens)
    return Variables(values, "claude", "Use any permission mode but auto.")


def _toml(text: str) -> str:
    escaped = re.sub(r'[^ -~]|["\\]', lambda match: f"\\U{ord(match[0]):08X}", text)
    return f'"{escaped}"'


def codex(server: Server, output_tokens: int) -> File:
    return File(
        "~/.codex/config.toml",
        f"""\
model = {_toml(server.model)}
model_provider = "strata"
model_context_window = {server.context_tokens}
model_auto_compact_token_limit = {server.context_tokens - output_tokens}
web_search = "disabled"
check_for_update_on_startup = false

[analytics]
enabled = false

[feedback]
enabled = false

[features]
plugins = false
apps = false

[model_providers.strata]
name = "Strata"
base_url = {_toml(f"{server.url}/v1")}
wire_api = "responses"
stream_max_retries = {_CODEX_RETRIES}
experimental_bearer_token = {_toml(server.api_key)}""",
    )


def opencode(server: Server, output_tokens: int) -> File:
    limit = {"context": server.context_tokens, "output": output_tokens}
    model = {"reasoning": True, "tool_call": True, "limit": limit}
    if "image" in server.modalities:
        model |= {
            "attachment": True,
            "modalities": {"input": ["text", "image"], "output": ["text"]},
        }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": server.api_key},
        "models": {server.model: model},
    }
    configuration = {
        "model": f"strata/{server.model}",
        "autoupdate": False,
        "share": "disabled",
        "enabled_providers": ["strata"],
        "provider": {"strata": provider},
    }
    # Before it parses the file, opencode replaces {env:NAME} and {file:PATH}.
    text = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(configuration, indent=2))
    return File("~/.config/opencode/opencode.json", text)


def pi(server: Server, output_tokens: int) -> File:
    model = {
        "id": server.model,
        "reasoning": True,
        # Otherwise pi sends nothing for "off", and the template's default is to think.
        "thinkingLevelMap": {"off": "none"},
        "input": server.modalities,
        "contextWindow": server.context_tokens,
        "maxTokens": output_tokens,
    }
    provider = {
        "baseUrl": f"{server.url}/v1",
        "api": "openai-completions",
        # pi takes $NAME for a variable, and !TEXT for a command to run.
        "apiKey": re.sub(r"\$|^!", r"$\g<0>", server.api_key),
        "models": [model],
    }
    reserve = min(_PI_RESERVE_TOKENS, output_tokens + _PI_MARGIN_TOKENS)
    # What a compaction keeps has to leave room, or the next follows at once.
    recent = min(_PI_RECENT_TOKENS, max(0, server.context_tokens - reserve) * 2 // 5)
    compaction = {"reserveTokens": reserve, "keepRecentTokens": recent}
    settings = {
        "defaultProvider": "strata",
        "defaultModel": server.model,
        "compaction": {"modelOverrides": {f"strata/{server.model}": compaction}},
        "retry": {"maxRetries": _PI_RETRIES},
    }
    return File(
        "~/.pi/agent/models.json",
        json.dumps({"providers": {"strata": provider}}, indent=2),
        f"And put these into ~/.pi/agent/settings.json:\n{json.dumps(settings)}",
    )


def open_webui(server: Server, _output_tokens: int) -> Variables:
    values: dict[str, object] = {
        "OPENAI_API_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": server.api_key,
        "ENABLE_OLLAMA_API": "false",
    }
    note = (
        "Or enter the URL and key under Admin Settings, Connections. "
        f"The context holds {server.context_tokens} tokens."
    )
    return Variables(values, "open-webui serve --port 3000", note)


@dataclass(frozen=True)
class Client:
    recipe: Callable[[Server, int], Variables | File]
    # A first request's instructions and tools, rounded up. `make test-clients` checks these.
    prompt_tokens: int = 0
    # What it keeps free besides a reply, whatever its configuration says.
    margin_tokens: int = 0

    @property
    def least_context_tokens(self) -> int:
        if not self.prompt_tokens:
            return 0
        return self.prompt_tokens + self.margin_tokens + _WORK_TOKENS + _LEAST_OUTPUT_TOKENS

    def configuration(self, server: Server) -> Variables | File:
        spare_tokens = max(0, server.context_tokens - self.least_context_tokens)
        limits = (
            _MOST_OUTPUT_TOKENS,
            server.context_tokens // 4,
            _LEAST_OUTPUT_TOKENS + spare_tokens,
        )
        return self.recipe(server, min(limits))


CLIENTS = {
    "claude": Client(claude, 15_000, 13_000),
    "codex": Client(codex, 10_000),
    "opencode": Client(opencode, 9_000),
    "pi": Client(pi, 2_000, _PI_MARGIN_TOKENS),
    "open-webui": Client(open_webui),
}
