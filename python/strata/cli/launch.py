"""`strata launch`: an agent, and a server for it."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, NoReturn

import click

from strata.cli import background
from strata.cli.agents import AGENTS
from strata.cli.command import settings_from
from strata.cli.connect import SMALL_MODEL, URL
from strata.cli.discovery import Remote, base_url, describe, own_host
from strata.cli.recipes import Server
from strata.cli.serve import serve
from strata.errors import StartupError
from strata.monitor import configure_logging
from strata.system.signals import IS_POSIX


class _Launch(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        # With -h as an option, click would find it in -hf.
        rest = super().parse_args(ctx, ["--help" if word == "-h" else word for word in args[:end]])
        ctx.params["arguments"] = args[end + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["|".join(AGENTS), "[MODEL] [OPTIONS] [-- ARGUMENTS]"]


@click.command(
    cls=_Launch,
    params=[SMALL_MODEL, URL],
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
)
@click.argument("agent", type=click.Choice(list(AGENTS)))
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def launch(agent: str, arguments: list[str], **choices: Any) -> None:
    """Run a coding agent on MODEL, in this folder. The agent gets the ARGUMENTS.

    It uses the server that is running, or starts one that ends with the last agent. MODEL and any
    further options, such as --port and --ctx-size, are those of `strata serve`.
    """
    if not (program := shutil.which(agent)):
        command = f"npm install -g {AGENTS[agent].npm_package}"
        raise click.ClickException(f"{agent} is not installed. To install it: {command}")
    try:
        invocation = AGENTS[agent].invocation(_server(agent, **choices))
        _become([program, *invocation.arguments, *arguments], os.environ | invocation.variables)
    except OSError as error:
        raise StartupError(f"cannot start {agent}: {error}") from error


def _server(agent: str, words: tuple[str, ...], url: str | None, small_model: str | None) -> Server:
    try:
        options = serve.make_context("strata serve", list(words)).params
    except click.UsageError as error:
        advice = f"Arguments for {agent} go after --."
        raise click.UsageError(f"{error.format_message()}\n{advice}") from error
    host, port, model = own_host(options["host"]), options["port"], options["model"]
    if not port:
        raise click.BadParameter("the agent needs a fixed port", param_hint="--port")

    def download() -> None:
        # Here, where there is a terminal for its progress.
        configure_logging()
        settings_from(**options)

    show_log = None if url else background.join(host, port, words, download)
    remote = Remote(base_url(url, host, port), next(iter(options["api_keys"]), ""), show_log)

    def identify(name: str, ids: list[str]) -> str:
        """By its file, since a name tells neither the quantisation nor an alias."""
        from strata.models import resolve

        with suppress(StartupError):
            found = resolve(name, options["cache_dir"], offline=True)
            if len(ids) > 1:
                return found.name
            if remote.props(ids[0])["model_path"] == found.path.name:
                return ids[0]
        return name

    try:
        return describe(remote, agent, model, small_model, identify)
    finally:
        if show_log:
            show_log()


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """The agent takes this process's place, and so its signals, terminal and exit status."""
    if not IS_POSIX:
        # Windows cannot do that. Its console sends Ctrl-C to the agent too.
        signal.signal(signal.SIGINT, lambda _number, _frame: None)
        sys.exit(subprocess.call(command, env=environment))
    # Python ignores these, which the agent would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, environment)
