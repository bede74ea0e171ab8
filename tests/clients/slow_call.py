"""Imported by the model's process of `strata serve`, to keep it in the middle of a call."""

import sys
import time

import llama_cpp

from strata.service import Service
from tests.clients.session import MID_CALL, without_calls
from tests.support.batches import entries_of

_real_start, _real_process = Service.start, llama_cpp.llama_process
_markers, _batches_in_call = [], []


async def _start(service, request, *more):
    _markers[:] = service.model.vocabulary.tokenize("<tool_call>", mid_text=True).tolist()
    is_title = not request.prompt.tools
    request = without_calls(request, *_markers) if is_title else request
    return await _real_start(service, request, *more)


def _process(context, kind, batch):
    entries = entries_of(batch)
    # A prompt has the marker too, in a longer batch.
    if _batches_in_call or (len(entries) < 4 and any(e.token in _markers for e in entries)):
        _batches_in_call.append(batch)
        time.sleep(0.3)
        if len(_batches_in_call) == 4:
            print(MID_CALL, file=sys.stderr, flush=True)
    return _real_process(context, kind, batch)


Service.start, llama_cpp.llama_process = _start, _process
