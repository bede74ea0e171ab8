"""`python -m tests.devices.estimate MODEL FLAGS`: each device's estimated and allocated bytes."""

import json
import sys
from contextlib import closing
from dataclasses import astuple

from strata.cli.command import settings_from
from strata.cli.serve import serve
from strata.engine.setup.fit import fitted
from strata.engine.setup.fit.apply import choose, free_memory_of, shape_of
from strata.engine.setup.options import context_options
from strata.llama.context import Context
from strata.llama.devices import chosen_gpus
from strata.llama.usage import usage_by_device
from strata.llama.weights import Weights


def compare(*words):
    asked = settings_from(**serve.make_context("serve", list(map(str, words))).params)
    settings = fitted(asked)
    guess = choose(shape_of(asked, asked), asked, free_memory_of(chosen_gpus(asked), asked)).usage
    with closing(Weights(settings)) as weights:
        options = context_options(weights, settings, settings.ctx_size)
        with closing(Context(weights, options)) as context:
            real = usage_by_device(weights.log_lines + context.log_lines, weights.gpus)
    return {name: (astuple(guess[name]), astuple(real[name])) for name in guess | real}


def assert_close(sizes):
    for name, (guess, real) in sizes.items():
        assert abs(sum(guess) - sum(real)) <= 0.1 * sum(real), (name, sizes)


if __name__ == "__main__":
    print(json.dumps(compare(*sys.argv[1:])))
