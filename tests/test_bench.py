"""The benchmark's counts, at its smallest. Its times are not asserted on."""

import json
import subprocess
import sys

from tests.support.assets import ROOT, scripted


def test_it_counts_reads_with_and_without_frontiers(tmp_path):
    options = {
        "--model": scripted(),
        "--servers": "strata,strata-no-frontiers",
        "--workloads": "reasoning-dropped",
        "--contexts": 600,
        "--rounds": 2,
        "--threads": 1,
        "--out": tmp_path,
    }
    words = [str(word) for pair in options.items() for word in pair]
    subprocess.run([sys.executable, "-m", "benches", "--no-chart", *words], cwd=ROOT, check=True)
    with_frontiers, without = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert with_frontiers["read_tokens"] == with_frontiers["floor_tokens"] == 64
    assert without["read_tokens"] > 64 + 20
    assert with_frontiers["limit"]["batch_tokens"] == 64
    assert "reasoning-dropped" in (tmp_path / "results.md").read_text()
