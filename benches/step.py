"""`python -m benches.step`: Strata's own time between passes, as beside a GPU.

On a CPU each pass streams the weights through the caches, and all that runs between two passes
starts cold. A GPU leaves them alone. So here a wait stands in for the pass, and the rows of logits
are those that `thin` gave before, each from another place in RAM.
"""

import asyncio
import sys
import time
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import llama_cpp

from benches.shapes import model_of
from strata.events import Finished
from strata.llama.context import Context
from strata.monitor import Monitor
from strata.request import Conversation, Message, Request, Sampling
from strata.service import Service
from strata.settings import Settings

PASS_SECONDS = 0.005
TOKENS, LAPS = 300, 5
_topics = count()


async def _reply(service: Service, top_k: int) -> None:
    request = Request(
        Conversation((Message("user", f"Topic {next(_topics)}."),)),
        sampling=Sampling(temperature=0.6, top_k=top_k, top_p=0.95, min_p=0),
        max_tokens=TOKENS,
        save_state=False,
    )
    stream = await service.start(request)
    while not any(isinstance(event, Finished) for event in await stream.next_events()):
        pass


async def _own_seconds(service: Service, replies: int, top_k: int) -> float:
    before = service.engine.stats()
    await asyncio.gather(*(_reply(service, top_k) for _ in range(replies)))
    after = service.engine.stats()
    return (after.own_seconds - before.own_seconds) / (after.decode_passes - before.decode_passes)


async def _measure(service: Service) -> None:
    rows, decode, steps = [], Context.decode, {}

    def recording(context, spans):
        given = decode(context, spans)
        rows.extend(row.copy() for row in given if row is not None)
        return given

    def replaying(context, spans):
        decode(context, spans)
        for span in spans:
            steps[span.sequence] = steps[span.sequence] + 1 if len(span.tokens) == 1 else 0
        # Each reply is at another place in the script, and so has other rows.
        return [rows[(steps[span.sequence] + 50 * span.sequence) % len(rows)] for span in spans]

    with patch.object(Context, "decode", recording):
        await _reply(service, 20)
    with (
        patch.object(Context, "decode", replaying),
        patch.object(Context, "_logits", lambda *_: None),
        patch.object(llama_cpp, "llama_process", lambda *_: time.sleep(PASS_SECONDS)),
    ):
        for replies, top_k in ((1, 20), (1, 0), (4, 20), (4, 0)):
            laps = [await _own_seconds(service, replies, top_k) for _ in range(LAPS)]
            print(f"{replies} at once, top_k {top_k}: {1000 * median(laps):.3f} ms a pass")


def main() -> None:
    sys.setswitchinterval(0.0002)
    with TemporaryDirectory() as folder:
        settings = Settings(model=model_of("thin"), ctx_size=8192, cache_dir=Path(folder))
        service = Service(settings, Monitor())
        try:
            asyncio.run(_measure(service))
        finally:
            service.close()


if __name__ == "__main__":
    main()
