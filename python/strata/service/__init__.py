"""One request from end to end: prepare, generate, remember, explain, read ahead.

Thread: prepares on workers, generates on the engine's, and hands events to the event loop.
May import: prompt and all below it.
"""

from strata.service.service import Service
from strata.service.stream import EventStream

__all__ = ["EventStream", "Service"]
