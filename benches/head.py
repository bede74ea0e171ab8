"""`python -m benches.head`: writing with a draft head, beside llama-server and fixed settings.

The fixture's head follows the script and guesses each fork of the thinking. A reply is new text
under a new `cache_salt`, and a copy when it is asked for again under the same one.
"""

from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benches.__main__ import BUILT_LLAMA_SERVER
from benches.agent import TOOLS, text
from benches.results import Figure
from benches.servers import Launch, LlamaServer, Server, StrataServer, default_threads
from tests.support import assets

HEAD = "--spec-type", "draft-mtp", "--spec-draft-n-max", "3"
NEW, COPY = "new text", "a copy"


def _servers(launch: Launch, llama_server: Path) -> list[Server]:
    return [
        StrataServer("auto", launch),
        StrataServer("none", launch, "--spec-type", "none"),
        StrataServer("draft-mtp", launch, *HEAD),
        LlamaServer("llama-server", launch, llama_server, "--flash-attn", "off", *HEAD),
    ]


def _ratio(own: Figure, *peers: Figure) -> str:
    peer = max(peers, key=lambda figure: figure.value)
    speeds = f"`{own.server}`, {own.value:.1f} | `{peer.server}`, {peer.value:.1f}"
    return f"| {own.name} | {speeds} | {own.spread_over(peer)} |"


@click.command(context_settings={"show_default": True})
@click.option(
    "--llama-server", type=click.Path(exists=True, path_type=Path), default=BUILT_LLAMA_SERVER
)
@click.option("--laps", type=click.IntRange(1), default=5)
@click.option(
    "--layers", type=click.IntRange(4), default=16, help="The fixture's; a multiple of 4."
)
def main(llama_server: Path, laps: int, layers: int) -> None:
    model = assets.scripted(
        layers=layers, width=1024, think_tokens=40, call_tokens=30, head="inside"
    )
    speeds: defaultdict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    drafts: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        launch = Launch(
            model=model, ctx_size=4096, threads=default_threads(), scratch=Path(scratch)
        )
        servers = [
            stack.enter_context(closing(s)) for s in _servers(launch, llama_server.absolute())
        ]
        for lap in range(laps):
            body = {"messages": [text("user", f"Take note {lap}.")], "tools": TOOLS}
            body |= {"temperature": 0, "cache_salt": str(lap)}
            for server in servers[:: -1 if lap % 2 else 1]:
                with server.running_alone():
                    # A fixed setting takes no notice of a copy.
                    replies = [server.chat(body) for _ in range(1 + (server.name == "auto"))]
                for kind, reply in ((NEW, replies[0]), (COPY, replies[-1])):
                    speeds[kind, server.name][lap] = reply.tokens_per_second
                drafts[server.name].append((replies[0].accepted_tokens, replies[0].drafted_tokens))
    figures = {key: Figure(*key, values) for key, values in speeds.items()}
    click.echo(_ratio(figures[NEW, "draft-mtp"], figures[NEW, "llama-server"]))
    for kind in (NEW, COPY):
        click.echo(_ratio(figures[kind, "auto"], figures[kind, "none"], figures[kind, "draft-mtp"]))
    click.echo(f"A plain pass: {1000 / figures[NEW, 'none'].value:.0f} ms")
    for name in ("draft-mtp", "llama-server"):
        accepted, drafted = map(sum, zip(*drafts[name], strict=True))
        click.echo(
            f"{name}: {accepted} of {drafted} drafted tokens accepted ({accepted / drafted:.3f})"
        )


if __name__ == "__main__":
    main()
