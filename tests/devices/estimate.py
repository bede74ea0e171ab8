"""`python -m tests.devices.estimate LINE... FLAGS`: what each command line makes of the devices."""

import json
import shlex
import sys
from contextlib import closing
from dataclasses import asdict, astuple, replace
from itertools import takewhile

from strata.cli.command import settings_from
from strata.cli.serve import serve
from strata.engine.setup.fit import fitted
from strata.engine.setup.fit.apply import choose, free_memory_of, shape_of
from strata.engine.setup.startup import open_memory, state_fingerprint
from strata.llama import Model
from strata.llama.devices import chosen_gpus
from strata.llama.usage import usage_by_device
from strata.settings import Settings


def load(*words):
    asked = settings_from(**serve.make_context("serve", list(map(str, words))).params)
    settings = fitted(asked)
    # Fitting may choose longer pieces, and then estimates for those.
    asked = replace(asked, ubatch_size=settings.ubatch_size)
    guess = choose(shape_of(asked, asked), asked, free_memory_of(chosen_gpus(asked), asked)).usage
    with closing(Model(settings)) as model, closing(open_memory(model, settings)) as memory:
        context = memory.context
        lines = model.weights.log_lines + context.log_lines
        real = usage_by_device(lines, model.weights.gpus)
        facts = asdict(context.options) | {
            "sizes": {name: (astuple(guess[name]), astuple(real[name])) for name in guess | real},
            "piece_tokens": context.options.computed_tokens,
            "flash_attention": context.flash_attention,
            "log": "\n".join(lines),
            "fingerprint": state_fingerprint(model, memory, settings).hex(),
        }
        # As llama.cpp's log tells it where it has turned flash attention on by itself.
        context.flash_attention = "off"
        unforced = Settings(model=settings.model)
        return facts | {"fingerprint_of_off": state_fingerprint(model, memory, unforced).hex()}


def assert_close(sizes):
    for name, (guess, real) in sizes.items():
        assert abs(sum(guess) - sum(real)) <= 0.1 * sum(real), (name, sizes)


if __name__ == "__main__":
    lines = list(takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    flags = sys.argv[1 + len(lines) :]
    print(json.dumps([load(*shlex.split(line), *flags) for line in lines]))
