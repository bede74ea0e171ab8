"""Two installations of Strata take turns on one model: `python -m benches.builds MODEL A B [LAPS]`.

A and B are their `strata` commands. It prints B's speed as a share of A's.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from tests.support.agent import filler
from tests.support.process import launch

FLAGS = "--spec-type", "none", "--cache-disk", 0, "--ctx-size", 2048
SETTINGS = {"max_tokens": 16, "ignore_eos": True, "temperature": 0}
PROMPT_TOKENS = 96


def lap(server, number):
    body = SETTINGS | {"prompt": filler(PROMPT_TOKENS, number), "cache_salt": str(number)}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()["timings"]


def main(model, first, second, laps="24"):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        servers = [
            stack.enter_context(launch(model, *FLAGS, cache_dir=folder / name, command=[command]))
            for name, command in {"a": first, "b": second}.items()
        ]
        timings = {server: [] for server in servers}
        for number in range(int(laps) + 1):
            for server in servers if number % 2 else servers[::-1]:
                timings[server].append(lap(server, number))
    for name, key in {"reading": "prompt_per_second", "writing": "predicted_per_second"}.items():
        # The first lap warms up.
        a, b = ([one[key] for one in timings[server][1:]] for server in servers)
        low, middle, high = quantiles([y / x for x, y in zip(a, b, strict=True)])
        speeds = f"{median(a):.1f} and {median(b):.1f} tokens/s"
        print(f"{name}: {speeds}; {middle:.3f}x, quartiles {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
