"""`python -m benches`, which `make bench` runs."""

import shutil
import signal
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from benches.client import WorkloadError
from benches.plan import Entrant, Plan, local_entrants, remote_entrant
from benches.report import as_json, as_markdown, commands_as_markdown
from benches.results import Results
from benches.run import Run
from benches.servers import default_threads
from benches.shapes import model_of
from benches.speed import PARTS, SHAPES, SPEED_TESTS
from benches.table import write_table
from benches.workloads import WORKLOADS
from strata.errors import StrataError
from strata.llama.devices import all_gpus
from strata.models import resolve
from tests.support import assets

NAMES = (*WORKLOADS, *SPEED_TESTS)
LEAST_CONTEXT_TOKENS = 500
BUILT_LLAMA_SERVER = assets.CACHE / "llama" / "bin" / "llama-server"
PAGE = assets.ROOT / "docs" / "performance.md"


def _chosen(listed: str, known: Collection[str], option: str) -> list[str]:
    names = list(known) if listed == "all" else listed.split(",")
    if unknown := [name for name in names if name not in known]:
        problem = f"{unknown[0]!r} is not one of {', '.join(known)}"
        raise click.BadParameter(problem, param_hint=option)
    return names


def _lengths(_context: click.Context, option: click.Parameter, listed: str) -> list[int]:
    kind = click.IntRange(LEAST_CONTEXT_TOKENS)
    return sorted({kind.convert(item, option, None) for item in listed.split(",")})


def _entrants(
    servers: str | None, llama_server: Path | None, urls: Sequence[str], key: str | None, name: str
) -> dict[str, Entrant]:
    local = local_entrants(llama_server and llama_server.absolute())
    default = ["strata"] if urls else [n for n, entrant in local.items() if entrant.is_default]
    chosen = _chosen(servers, local, "--servers") if servers not in (None, "none") else default
    entrants = {} if servers == "none" else {server: local[server] for server in chosen}
    entrants |= {url: remote_entrant(url, key, name) for url in urls}
    if not entrants:
        raise click.UsageError("no server to measure: give --url or --servers")
    return entrants


def _models(given: str | None, short_replies: bool) -> dict[str, Callable[[], Path]]:
    think, call = (20, 30) if short_replies else (100, 150)
    models: dict[str, Callable[[], Path]] = {
        "fixture": lambda: assets.scripted(
            layers=8, width=512, think_tokens=think, call_tokens=call, vocabulary="starcoder"
        ),
        "small": lambda: assets.smollm2("Q8_0"),
        "trained": lambda: resolve(f"{assets.SMOLLM3}:Q4_0", assets.CACHE).path,
        **{shape: partial(model_of, shape) for shape in SHAPES},
    }
    return dict.fromkeys(models, lambda: resolve(given, assets.CACHE).path) if given else models


def _has_defaults() -> bool:
    """Whether this is the run that the page describes."""
    context = click.get_current_context()
    chosen = set(context.params) - {"llama_server", "out", "url_key"}
    return all(context.get_parameter_source(name) is ParameterSource.DEFAULT for name in chosen)


def _save(folder: Path, results: Results) -> None:
    (folder / "results.json").write_text(as_json(results))
    (folder / "results.md").write_text(as_markdown(results) + commands_as_markdown(results))


@click.command(context_settings={"show_default": True})
@click.option(
    "--model", help="A GGUF file or owner/repo[:quant].  [default: a fixture, then SmolLM3]"
)
@click.option(
    "--llama-server",
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    default=lambda: shutil.which(BUILT_LLAMA_SERVER) or shutil.which("llama-server"),
    show_default="the one in .cache/llama/bin, or on PATH",
    help="The llama-server program to compare with.",
)
@click.option("--url", multiple=True, help="A running server that serves --model. Repeatable.")
@click.option("--url-key", envvar="BENCH_URL_KEY", show_envvar=True, help="Its API key.")
@click.option("--url-model", default="", help="Its name for the model.  [default: its first]")
@click.option("--servers", help="Those to start: a comma-separated list, all or none.")
@click.option("--parts", help=f"Of {', '.join(PARTS)}.  [default: all that this machine can run]")
@click.option("--workloads", help=f"For every server at every length: all, or {', '.join(NAMES)}.")
@click.option("--contexts", default="8000", callback=_lengths, help="Lengths in tokens.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Timed requests per workload.")
@click.option("--threads", type=click.IntRange(1), default=default_threads(), help="Per server.")
@click.option("--floor-tokens", type=click.IntRange(1), default=64, help="New tokens in a round.")
@click.option("--short-replies", is_flag=True, help="A fifth as long, to afford more rounds.")
@click.option("--pause-seconds", type=click.FloatRange(0), default=30, help="Before a user turn.")
@click.option("--limit/--no-limit", "measure_limit", default=False, help="Time bare llama.cpp.")
@click.option("--chart/--no-chart", default=False, help="Draw round-time.svg.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=assets.CACHE / "bench",
    show_default=".cache/bench",
    help="The folder for results.md, results.json and the chart.",
)
def main(
    model: str | None,
    llama_server: Path | None,
    url: tuple[str, ...],
    url_key: str | None,
    url_model: str,
    servers: str | None,
    parts: str | None,
    workloads: str | None,
    short_replies: bool,
    chart: bool,
    out: Path,
    **options: Any,
) -> None:
    """Time agents' requests on Strata and other servers, side by side. See docs/performance.md."""
    if url and not model:
        raise click.UsageError("--url needs --model, whose template and vocabulary give the floor")
    entrants = _entrants(servers, llama_server, url, url_key, url_model)
    names = _chosen(workloads, NAMES, "--workloads") if workloads else []
    # The shapes are models of their own.
    runnable = [
        p
        for p in PARTS
        if (p != "gpu" or all_gpus()) and not (model and p in ("gpu", "short-passes"))
    ]
    options["parts"] = _chosen(parts, PARTS, "--parts") if parts else runnable
    if not (llama_server or servers or url):
        click.echo("No llama-server: docs/performance.md says how to build it.", err=True)
    # A frozen server would outlive this process unless it is killed on the way out.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        plan = Plan(
            models=_models(model, short_replies), entrants=entrants, workloads=names, **options
        )
        out.mkdir(parents=True, exist_ok=True)
        run = Run(plan, out, partial(_save, out))
        with suppress(KeyboardInterrupt):
            run.execute()
            if llama_server and _has_defaults():
                write_table(run.results, PAGE)
                click.echo(f"Wrote the table in {PAGE}")
    except (StrataError, WorkloadError, OSError) as error:
        raise click.ClickException(str(error)) from error
    _publish(run.results, out, chart)


def _publish(results: Results, folder: Path, chart: bool) -> None:
    _save(folder, results)
    click.echo(as_markdown(results))
    written = ["results.md", "results.json"]
    if chart:
        # Here, so that a run without a chart needs no matplotlib.
        from benches.chart import draw

        if draw(results, folder / "round-time.svg"):
            written.append("round-time.svg")
    click.echo(f"Wrote {', '.join(written)} in {folder}")
    if not (results.rows or results.figures):
        raise click.ClickException("nothing was measured")


if __name__ == "__main__":
    main()
