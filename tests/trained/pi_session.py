"""Real pi writes a file; the server restarts; pi reads another. `agents.isolated` runs this."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tests.api.wire import counting_reads, floor_of
from tests.clients.agents import finish
from tests.trained.smollm3 import serve_without_flags

# Asked for a change in a later turn, SmolLM3 is about as likely to say that it has made it. So the
# change comes first, and the later turn asks for what only a call can tell.
STEPS = (
    ['Call the write tool with path "a.ini" and content "port = 9090". Then say that it is done.'],
    ["--continue", 'Call the read tool with path "b.ini". Then say which port it sets.'],
)


def sample_greedily(server):
    """pi sends no temperature and no seed. Gives by how much each reply's first token wins."""
    leads, make_sampler = [], server.service.model.sampler

    class Greedy:
        def __init__(self, sampling, prompt):
            self._real = make_sampler(replace(sampling, temperature=0), prompt)
            self.accept, self._is_first = self._real.accept, True

        def sample(self, logits, *arguments):
            if self._is_first:
                leads.append(float(np.ptp(np.sort(logits)[-2:])))
                self._is_first = False
            return self._real.sample(logits, *arguments)

    server.service.model.sampler = Greedy
    return leads


def write_restart_and_read(agent):
    steps = []
    for words in STEPS:
        with (
            serve_without_flags(Path(agent.home, "cache")) as server,
            counting_reads(server) as reads,
        ):
            leads = sample_greedily(server)
            finish(agent.start(server.url, "--thinking", "off", *words))
            endings = server.monitor.endings.values()
            steps.append(
                [
                    {
                        "read": read,
                        "lead": lead,
                        "floor": floor_of(server, ending.prompt_ids.tolist()),
                        "prompt": server.text_of(ending.prompt_ids),
                        "reply": server.text_of(ending.reply_ids),
                    }
                    for read, lead, ending in zip(reads, leads, endings, strict=True)
                ]
            )
    return steps
