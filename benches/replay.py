"""`python -m benches.replay FILE`: what drafts would give on a recorded conversation.

The server's own drafter proposes and its own rule chooses the length. The recorded reply decides
what is accepted, and a cost curve stands in for the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from benches.recorded import Round, read_messages, rounds
from strata._core import Drafter
from strata.engine.drafts.costs import GPU, Curve
from strata.engine.drafts.lengths import LengthRule, Offer, SteadySize
from strata.engine.drafts.sources import GENERATION_TOKENS
from strata.errors import StrataError
from strata.llama import load_vocabulary
from strata.settings import Settings
from strata.template.jinja import Template
from strata.tokens import common_prefix
from tests.support import assets

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass
class Tally:
    """Of the tokens after each reply's first, which comes with its prompt."""

    tokens: int = 0
    passes: int = 0
    # The passes whose shape was not that of the pass before.
    changes: int = 0
    cost: float = 0.0
    # Without drafts.
    plain_cost: float = 0.0
    drafted: int = 0
    accepted: int = 0


def replay(
    conversation: Sequence[Round], curve: Curve, change_cost: float, *, replays: bool
) -> Tally:
    ends = list({int(one.reply[-1]) for one in conversation})
    drafter, tally, most = Drafter(GENERATION_TOKENS, ends), Tally(), len(curve) - 1
    tokens = np.concatenate([part for one in conversation for part in (one.read, one.reply[:-1])])
    rule, start = LengthRule(replays=replays), 0
    for one in conversation:
        start += len(one.read)
        written, steady = drafter.begin(tokens[:start], tokens[:0], False), SteadySize()
        drafter.extend(written, one.reply[:1])
        position = pending = 1
        while position < len(one.reply):
            proposed, chances = drafter.propose(written, (), most)
            last_size, offer = steady.size, Offer(chances, most, pending)
            choices = rule.choices([offer], curve, most, last_size or 0)
            size, [length], *_ = steady.choose(list(choices), change_cost)
            accepted = common_prefix(np.array(proposed[:length]), one.reply[position:-1])
            drafter.extend(written, one.reply[position : position + accepted + 1])
            position += accepted + 1
            tally.passes += 1
            tally.changes += size != last_size
            tally.cost += curve[size] + change_cost * (size != last_size)
            tally.drafted += length
            tally.accepted += accepted
            pending = pending + accepted + 1 if replays and accepted < length else 1
        if pending > 1:
            tally.cost += curve[pending - 2] + change_cost
        tally.tokens += len(one.reply) - 1
        tally.plain_cost += len(one.reply) - 1 + change_cost
        start += len(one.reply) - 1
        drafter.keep(written, tokens[:start])
    return tally


def _curve(cost: str, most: int) -> Curve:
    batch = np.arange(1, most + 2)
    try:
        if ":" not in cost:
            curve = 1 + float(cost) * (batch - 1)
        else:
            given = dict(map(float, point.split(":")) for point in cost.split(","))
            sizes, costs = zip(*sorted(({1: 1} | given).items()), strict=True)
            curve = np.interp(batch, sizes, costs)[: int(sizes[-1])] / costs[0]
        if not (np.isfinite(curve) & (curve > 0)).all():
            raise ValueError
    except ValueError:
        raise click.BadParameter(f"{cost!r} is no cost", param_hint="--cost") from None
    return curve.tolist()


@click.command(context_settings={"show_default": True})
@click.argument("file", type=FILE)
@click.option(
    "--cost",
    multiple=True,
    default=("0", "0.03", "0.2"),
    help="Of an extra token, in passes; or of whole batches, as in 2:1.7,4:1.5,32:7. Repeatable.",
)
@click.option(
    "--change-cost",
    type=click.FloatRange(0),
    default=GPU.change_cost,
    help="Of a change of shape, in passes.",
)
@click.option("--hybrid", is_flag=True, help="Evaluate again what was right in a wrong draft.")
@click.option("--vocabulary", type=FILE, help="A GGUF file.  [default: Qwen3.5's]")
@click.option("--template", type=FILE, help="A chat template.  [default: Qwen3.5's]")
@click.option(
    "--spec-draft-n-max", "most", type=click.IntRange(0, 255), default=Settings.spec_draft_n_max
)
def main(
    file: Path,
    cost: tuple[str, ...],
    change_cost: float,
    hybrid: bool,
    vocabulary: Path | None,
    template: Path | None,
    most: int,
) -> None:
    """Replay FILE, which has one OpenAI chat message a line, with Strata's drafts."""
    curves = {name: _curve(name, most) for name in cost}
    try:
        messages = read_messages(file)
        words = load_vocabulary(vocabulary or assets.vocabulary_path("qwen35"))
        source = (template or assets.template_path("Qwen3.5-4B")).read_text("utf-8-sig")
        conversation = list(
            rounds(messages, Template(source, words.bos_text, words.eos_text), words)
        )
    except (StrataError, UnicodeError) as error:
        raise click.ClickException(f"{file}: {error}") from error
    written = sum(len(one.reply) for one in conversation)
    if written <= len(conversation):
        raise click.ClickException(f"{file} has no assistant message with any text")
    read = sum(len(one.read) for one in conversation)
    click.echo(f"{len(conversation):,} replies: {written:,} tokens written, {read:,} read")
    for name, curve in curves.items():
        tally = replay(conversation, curve, change_cost, replays=hybrid)
        click.echo(
            f"cost {name}: {tally.tokens / tally.passes:.2f} tokens a pass, "
            f"speed-up {tally.plain_cost / tally.cost:.2f}, "
            f"{1 - tally.changes / tally.passes:.1%} of passes with the shape before, "
            f"{tally.accepted:,} of {tally.drafted:,} drafted tokens accepted"
        )


if __name__ == "__main__":
    main()
