import io
import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from strata.events import Finished, Miss, Report, Timings, Unenforced
from strata.monitor import Monitor
from strata.monitor.console import ERASE_LINE, ConsoleHandler, printable
from strata.monitor.requests import KEPT_PER_SCOPE, KEPT_SALTS_PER_KEY
from strata.request import Scope

EDIT = Miss("changed", 300, "messages[7], tool result, changed", "messages[7]")
REPORT = Report("tool-output-ids", 5000, 1000, 3700, 300, 0, (EDIT,))
FINISHED = Finished("end", None, REPORT, Timings(0.5, 1, 2, 1.5), np.zeros(0, np.int32), (7, 8), 0)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def log_to():
    logger = logging.getLogger("strata")
    handlers = logger.handlers

    def attach(stream):
        logger.setLevel(logging.INFO)
        logger.handlers = [ConsoleHandler(stream)]
        return stream

    yield attach
    logger.handlers = handlers


def run_request(monitor, id, scope, calls=()):
    monitor.queued(id, scope, "chat", REPORT.prompt_tokens)
    monitor.started(id, REPORT)
    monitor.finished(id, FINISHED, calls)


def read_slowly(seconds_per_batch):
    now = [0.0]
    monitor = Monitor(clock=lambda: now[0])
    monitor.queued("a", Scope(), "chat", REPORT.prompt_tokens)
    monitor.started("a", REPORT)
    for position in (2000, 3000, 4000):
        now[0] += seconds_per_batch
        monitor.progressed("a", position)
    return monitor


def test_a_request_gets_one_line(log_to):
    log = log_to(io.StringIO())
    monitor = Monitor(iter([0, 1, 1.25]).__next__, model="big")
    monitor.queued("a", Scope(), "chat", REPORT.prompt_tokens, client="pi")
    monitor.started("a", REPORT)
    monitor.decoded("a", 1)
    monitor.decoded("a", 2)
    monitor.finished("a", FINISHED, ["grep"])
    (line,) = log.getvalue().splitlines()
    assert line.split(" ", 2)[2] == (
        "chat a match=tool-output-ids cached=1000 read=4000 reread=300 wrote=2 stop=end "
        'first_token=1.500 seconds=3.500 tokens_per_second=4.0 model="big" client="pi" '
        'calls="grep" miss=changed:300:"messages[7], tool result, changed"'
    )


def test_a_tool_name_forges_neither_a_line_nor_a_field(log_to):
    log = log_to(io.StringIO())
    run_request(Monitor(), "a", Scope(), ['<b>x" cached=9\r\n\x1b[2J\x9b\u2028\u202e\ud800é'])
    (line,) = log.getvalue().splitlines()
    assert r'calls="<b>x\" cached=9\r\n\u001b[2J\x9b\u2028\u202e\ud800é"' in line


def test_text_in_a_traceback_cannot_start_a_line(log_to):
    log = log_to(io.StringIO())
    error = ValueError("x\n2030-01-01 00:00:00 stopped\x1b[2J")
    logging.getLogger("strata.any").error("one\ntwo", exc_info=error)
    first, *rest = log.getvalue().splitlines()
    assert first.endswith(r"ERROR: one\ntwo")
    assert rest == ["  | ValueError: x", r"  | 2030-01-01 00:00:00 stopped\x1b[2J"]


@given(st.text(st.characters()))
@settings(derandomize=True, deadline=None)
def test_any_text_becomes_printable(text):
    assert printable(text).isprintable()


def test_a_terminal_redraws_a_long_read(log_to):
    log = log_to(Terminal())
    read_slowly(2).finished("a", FINISHED, [])
    _, *bars, last = log.getvalue().split(ERASE_LINE)
    assert len(bars) == 3
    assert bars[1].endswith("reading [########--------] 2000/4000 500/s 4s left")
    assert "match=" in last and last.endswith("\n")


@pytest.mark.parametrize(("seconds_per_batch", "lines"), [(0.1, 0), (2, 1)])
def test_a_file_gets_few_progress_lines(log_to, seconds_per_batch, lines):
    log = log_to(io.StringIO())
    read_slowly(seconds_per_batch)
    assert len(log.getvalue().splitlines()) == lines
    assert "\x1b" not in log.getvalue()


def test_a_long_reply_shows_its_tokens_and_their_rate(log_to):
    log, now = log_to(Terminal()), [0.0]
    monitor = Monitor(clock=lambda: now[0])
    monitor.queued("a", Scope(), "chat", REPORT.prompt_tokens)
    monitor.started("a", REPORT)
    for tokens in range(1, 26):
        monitor.decoded("a", tokens)
        now[0] += 0.125
    lines = [line.split(" ", 2)[2] for line in log.getvalue().split(ERASE_LINE)[1:]]
    assert lines == [f"writing {tokens} tokens 8.0/s" for tokens in range(17, 26, 2)]
    (view,) = monitor.requests(Scope())
    assert (view.written_tokens, view.tokens_per_second) == (25, 8)


def test_a_cancelled_read_keeps_its_position():
    monitor = read_slowly(0)
    assert [(v.state, v.position) for v in monitor.requests(Scope())] == [("reading", 4000)]
    monitor.cancelled("a")
    (view,) = monitor.requests(Scope())
    assert (view.state, view.stop_reason, view.position) == ("finished", "cancelled", 4000)


def test_a_deleted_turn_keeps_no_name_from_its_schemas():
    monitor = Monitor()
    report = replace(REPORT, unenforced=(Unenforced("swordfish", "/properties/a", "no"),))
    monitor.queued("a", Scope(), "chat", REPORT.prompt_tokens)
    monitor.finished("a", replace(FINISHED, report=report), [])
    assert "swordfish" in repr(monitor.requests(Scope()))
    monitor.forget("", "a")
    assert "swordfish" not in repr(monitor.requests(Scope()))


def test_lists_are_separate_and_bounded():
    monitor = Monitor()
    run_request(monitor, "quiet", Scope("ann"))
    for n in range(KEPT_PER_SCOPE + 5):
        run_request(monitor, f"busy{n}", Scope("bob"))
    assert [view.id for view in monitor.requests(Scope("ann"))] == ["quiet"]
    assert len(monitor.requests(Scope("bob"))) == KEPT_PER_SCOPE
    assert monitor.requests(Scope("ann", "salt")) == []

    for n in range(KEPT_SALTS_PER_KEY):
        run_request(monitor, f"salted{n}", Scope("bob", str(n)))
    assert monitor.requests(Scope("bob")) == []
    assert [view.id for view in monitor.requests(Scope("ann"))] == ["quiet"]
