"""The `strata` command: its subcommands and flags.

Thread: the main one.
May import: any package.
"""

from importlib import import_module
from typing import Any

import click

from strata import __version__
from strata.errors import StrataError

# Each lives in the module of its name, which is imported only when the command is used:
# llama.cpp and the HTTP stack take a second to load.
COMMANDS = {
    "launch": "Run a coding agent on a local model.",
    "serve": "Serve a model over HTTP.",
    "connect": "Print a client's configuration for the running server.",
    "doctor": "Check the installation, or a model on this machine.",
    "cache": "List or clear what is kept on disk.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StrataError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="strata", message="%(prog)s %(version)s")
def main() -> None:
    """A local LLM server for coding agents that reads no token twice."""
