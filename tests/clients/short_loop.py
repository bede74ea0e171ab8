"""Imported by a model's process, so that the scripted model answers after two tool rounds.

A conversation that names an endless task goes on instead, and logs each of its rounds.
"""

import re
import sys

from strata.service import Service
from tests.clients.session import without_calls

_real_start = Service.start


async def _start(service, request, *more):
    results = [message.text for message in request.prompt.messages if message.role == "tool"]
    task = re.search(r"endless task \d", str(request.prompt.messages))
    is_last = len(results) == 2 and not task
    if task and results:
        print(f"a round of {task[0]}", file=sys.stderr, flush=True)
    if is_last:
        print(f"{service.model_name} answers after {results}", file=sys.stderr, flush=True)
    if is_last or not request.prompt.tools:
        (marker,) = service.model.vocabulary.tokenize("<tool_call>", mid_text=True).tolist()
        request = without_calls(request, marker)
    return await _real_start(service, request, *more)


Service.start = _start
