"""The benchmark's counts, at its smallest. Its times are not asserted on."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from benches import replay, writing
from benches.results import Figure, Results
from benches.table import as_table, write_table
from benches.targets import judge
from tests.support.assets import ROOT, scripted


def test_it_counts_reads_with_and_without_frontiers(tmp_path):
    options = {
        "--model": scripted(vocabulary="starcoder"),
        "--servers": "strata,strata-no-frontiers",
        "--workloads": "reasoning-dropped",
        "--contexts": 600,
        "--rounds": 1,
        "--threads": 1,
        "--out": tmp_path,
    }
    words = [str(word) for pair in options.items() for word in pair]
    subprocess.run([sys.executable, "-m", "benches", "--limit", *words], cwd=ROOT, check=True)
    with_frontiers, without = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert with_frontiers["read_tokens"] == with_frontiers["floor_tokens"] == 64
    assert without["read_tokens"] > 64 + 20
    assert with_frontiers["limit"]["batch_tokens"] == 64
    assert "reasoning-dropped" in (tmp_path / "results.md").read_text()


def test_the_table_pairs_laps_with_the_peers_best_setting(tmp_path):
    results = Results(dict.fromkeys(("processor", "memory", "system", "versions"), "x"))
    laps = {"strata": (2, 4, 6), "llama-server": (9, 9, 30), "llama-server-alt": (6, 8, 9)}
    results.figures = [Figure(writing.ROUND, s, dict(enumerate(v))) for s, v in laps.items()]
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- make bench -->\nold\n<!-- end -->\nAfter\n")
    write_table(results, page)
    text = page.read_text()
    assert "| 4.00 s | 8.00 s | `llama-server-alt` | **2.00** (1.50 to 3.00) |" in text
    assert text.startswith("Before") and text.endswith("After\n") and "old" not in text


def test_a_setting_that_fails_the_longest_lap_is_not_the_best_for_that():
    results = Results({})
    laps = {"strata": (2, 4, 6), "llama-server": (6, 8), "llama-server-alt": (5, 8, 9)}
    results.figures = [Figure(writing.ROUND, s, dict(enumerate(v))) for s, v in laps.items()]
    assert "`llama-server-alt` | **2.00** (1.50 to 2.50) |" in as_table(results)
    assert [verdict.ratio for verdict in judge(results)] == [2]


FILE = " ".join(f"line{number * 7919 % 1000}" for number in range(100))
RECORDED = [{"role": "user", "content": FILE}, {"role": "assistant", "content": FILE}]


def replayed(tmp_path, text, *flags):
    (tmp_path / "recorded.jsonl").write_bytes(text.encode())
    return CliRunner().invoke(replay.main, [str(tmp_path / "recorded.jsonl"), *flags])


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n\r\n")])
def test_a_replayed_copy_is_drafted_where_that_pays(tmp_path, start, line_end):
    text = start + line_end.join(map(json.dumps, RECORDED))
    _, cheap, dear = replayed(
        tmp_path, text, "--cost", "0.03", "--cost", "2:2,64:64"
    ).output.splitlines()
    assert float(cheap.split()[2]) > 15
    assert "1.00 tokens a pass, speed-up 1.00" in dear and "0 of 0" in dear


def test_a_replay_names_the_line_that_is_no_message(tmp_path):
    result = replayed(tmp_path, json.dumps(RECORDED[0]) + "\n[]\n")
    assert result.exit_code == 1
    assert "line 2 is no chat message" in result.output
