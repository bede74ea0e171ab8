"""The wording of the log's lines about requests."""

import json
from collections.abc import Sequence

from strata.events import BrokenCall, Finished, Miss, Repair
from strata.monitor.console import printable
from strata.monitor.requests import RequestView

BAR_CELLS = 16
MAX_QUOTED_CHARACTERS = 400


def parties(view: RequestView) -> str:
    return f"model={quoted(view.model)} client={quoted(view.client)}"


def finished_line(view: RequestView, finished: Finished) -> str:
    report, timings = finished.report, finished.timings
    seconds = timings.queue_seconds + timings.read_seconds + timings.reply_seconds
    fields = [
        f"{view.route} {view.id} match={report.match}",
        f"cached={report.cached_tokens} read={report.read_tokens}",
    ]
    if report.reread_tokens:
        fields.append(f"reread={report.reread_tokens}")
    if report.read_ahead_tokens:
        fields.append(f"read_ahead={report.read_ahead_tokens}")
    fields.append(f"wrote={len(finished.reply_ids)} stop={finished.reason}")
    fields.append(f"first_token={timings.first_token_seconds:.3f} seconds={seconds:.3f}")
    if view.tokens_per_second is not None:
        fields.append(f"tokens_per_second={view.tokens_per_second:.1f}")
    fields.append(parties(view))
    if finished.drafted_tokens:
        fields.append(f"drafted={finished.drafted_tokens} accepted={finished.accepted_tokens}")
    if view.calls:
        fields.append(f"calls={quoted(','.join(view.calls))}")
    fields += (_slip_field("repair", repair) for repair in report.repairs)
    fields += (_slip_field("broken_call", call) for call in report.broken_calls)
    fields += map(_miss_field, report.misses)
    return " ".join(fields)


def prefill_line(done_tokens: int, total_tokens: int, seconds: float) -> str:
    rate = done_tokens / seconds
    bar = ("#" * (BAR_CELLS * done_tokens // total_tokens)).ljust(BAR_CELLS, "-")
    left = (total_tokens - done_tokens) / rate
    return f"reading [{bar}] {done_tokens}/{total_tokens} {rate:.0f}/s {left:.0f}s left"


def decode_line(views: Sequence[RequestView]) -> str:
    """One line for all the replies under way, so that they do not take turns to erase it."""
    figures = (
        f"{view.written_tokens} tokens {view.tokens_per_second:.1f}/s"
        for view in views
        if view.tokens_per_second is not None
    )
    return f"writing {', '.join(figures)}"


def quoted(text: str) -> str:
    """A value that a client had a hand in, which must not pass for further fields."""
    return printable(json.dumps(clipped(text), ensure_ascii=False))


def clipped(text: str) -> str:
    return text if len(text) <= MAX_QUOTED_CHARACTERS else f"{text[:MAX_QUOTED_CHARACTERS]}..."


def _slip_field(name: str, slip: Repair | BrokenCall) -> str:
    return f"{name}={slip.kind}:{quoted(slip.tool)}" if slip.tool else f"{name}={slip.kind}"


def _miss_field(miss: Miss) -> str:
    field = f"miss={miss.cause}:{miss.tokens}:{quoted(miss.detail)}"
    return f"{field} near={quoted(miss.excerpt)}" if miss.excerpt else field
