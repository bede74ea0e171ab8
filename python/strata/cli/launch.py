"""`strata launch`: an agent, and a server for it."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from urllib.parse import urlsplit

import click

from strata.cli import background
from strata.cli.agents import AGENTS
from strata.cli.argv import own_words
from strata.cli.command import TYPED, options_of, settings_from
from strata.cli.connect import SMALL_MODEL, URL
from strata.cli.discovery import Remote, base_url, describe, own_host
from strata.cli.recipes import Server
from strata.cli.serve import serve
from strata.errors import StartupError
from strata.monitor import configure_logging
from strata.system.signals import IS_POSIX

Options = dict[str, Any]
_FOR_A_RUNNING_SERVER = {"model", "host", "port", "api_keys", "api_key_file"}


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
        server = _server(agent, **choices)
        invocation = AGENTS[agent].invocation(server)
        environment = os.environ | _past_any_proxy(server.url) | invocation.variables
        _become([program, *invocation.arguments, *arguments], environment)
    except OSError as error:
        raise StartupError(f"cannot start {agent}: {error}") from error


def _server(agent: str, words: tuple[str, ...], url: str | None, small_model: str | None) -> Server:
    try:
        parsed = serve.make_context("strata serve", list(words))
    except click.UsageError as error:
        advice = f"Arguments for {agent} go after --."
        raise click.UsageError(f"{error.format_message()}\n{advice}") from error
    options = parsed.params
    host, port, model = own_host(options["host"]), options["port"], options["model"]
    if not port:
        raise click.BadParameter("the agent needs a fixed port", param_hint="--port")
    show_log = None
    if not url:
        prepare = partial(_prepare, words, options, small_model)
        show_log = background.join(host, port, prepare)
    remote = Remote(base_url(url, host, port), next(iter(options["api_keys"]), ""), show_log)
    if not show_log and parsed.meta[TYPED].keys() - _FOR_A_RUNNING_SERVER:
        click.echo(f"The server at {remote.url} keeps the flags that it started with.", err=True)
    try:
        return describe(remote, agent, model, small_model, partial(_identify, remote, options))
    finally:
        if show_log:
            show_log()


def _for_serve(words: tuple[str, ...], options: Options, small: str | None) -> tuple[str, ...]:
    model, routing = options["model"], options["routing"]
    if routing.models_dir or routing.models_preset:
        # MODEL and the small one are names of those.
        return _without_model(words, model)
    if small in (None, model, *routing.more_models):
        return words
    from strata.models import DEFAULT_MODEL

    return (*words, str(small)) if model else (*words, DEFAULT_MODEL, str(small))


def _without_model(words: tuple[str, ...], model: str | None) -> tuple[str, ...]:
    """The same word may also be a flag's value."""
    ctx = click.Context(serve)
    for at in (at for at, word in enumerate(words) if word == model):
        so_far, _ = own_words(words[: at + 1], options_of(serve, ctx))
        given, *_ = serve.make_parser(ctx).parse_args(so_far)
        if given["model"] == model:
            return words[:at] + words[at + 1 :]
    return words


def _prepare(words: tuple[str, ...], options: Options, small: str | None) -> tuple[str, ...]:
    """Download here, where there is a terminal for the progress. Gives the words for the server."""
    words = _for_serve(words, options, small)
    options = serve.make_context("strata launch", list(words)).params
    models = [options["model"], *options["routing"].more_models]
    configure_logging()
    for model in filter(None, models) if options["routing"].has_several else models:
        settings_from(**options | {"model": model})
    return words


def _identify(remote: Remote, options: Options, name: str, ids: list[str]) -> str:
    """By its file, since a name tells neither the quantisation nor an alias."""
    from strata.models import resolve

    with suppress(StartupError):
        found = resolve(name, options["cache_dir"], offline=True)
        id = found.name if len(ids) > 1 else ids[0]
        if id in ids and remote.props(id)["model_path"] == found.path.name:
            return id
    return name


def _past_any_proxy(url: str) -> dict[str, str]:
    """One that is set for the internet cannot reach the server, and would see the conversation."""
    theirs = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = theirs if theirs == "*" else ",".join(filter(None, (theirs, urlsplit(url).hostname)))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), str(hosts))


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
