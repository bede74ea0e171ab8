"""`python -m tests.cli.generated` rewrites what follows from the flags, ours and llama-server's."""

import re

import click

from strata.cli.flags import GROUPS
from tests.support.assets import ROOT, llama_cpp_source

# Its README has dropped these, and model cards have not.
OLDER = ("1 -dt --defrag-thold", "0 -dio --direct-io", "0 -ndio --no-direct-io")


def llama_servers_flags():
    """A line for each: its number of values, and its names. A switch's two ways are two flags."""
    text = (llama_cpp_source() / "tools/server/README.md").read_text()
    section = text.partition("HELP_START")[2].partition("HELP_END")[0]
    row = r"^\| `((?:-[\w.-]+, +)*-[\w.-]+)( .*?)?` \|(?:.*\(env: (LLAMA_\w+))?"
    for names, value, variable in re.findall(row, section, re.M):
        count = 2 if value == " START END" else int(bool(value))
        ways = re.split(r", +(?=(?:-n[\w-]+, +)?--no-)", names, maxsplit=1)
        for way, name in zip(ways, (variable, variable.replace("_ARG_", "_ARG_NO_")), strict=False):
            yield " ".join([str(count), *way.replace(",", " ").split(), *name.split()])
    yield from OLDER


def reference():
    for title, flags in GROUPS.items():
        yield f"\n### {title}\n\n| Flag | Meaning | Default |\n|---|---|---|"
        for flag in flags:
            names = ", ".join(f"`{name}`" for name in (*flag.opts, *flag.secondary_opts))
            value = (
                "" if flag.is_flag else " " + flag.make_metavar(click.Context(click.Command("")))
            )
            cells = names + re.sub(r"[][]", "", value).replace("|", ", "), flag.help, flag.shown
            yield "| " + " | ".join(re.sub(r"([\\*])", r"\\\1", cell) for cell in cells) + " |"


def files():
    """Each with the text that it should have."""
    page = ROOT / "docs/configuration.md"
    before, start, _, end, after = re.split(r"(<!-- .* -->\n)", page.read_text())
    heading = "# Made from llama-server's README by `python -m tests.cli.generated`."
    return {
        page: before + start + "\n".join(reference()) + "\n\n" + end + after,
        ROOT / "python/strata/cli/llama_server.txt": "\n".join(
            [heading, *llama_servers_flags(), ""]
        ),
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
