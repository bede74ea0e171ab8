"""One request from end to end: prepare, generate, remember, explain, read ahead.

Thread: prepares on workers, generates on the engine's, and hands events to the event loop.
May import: prompt and all below it.
"""

from strata.service.kinds import AnyService, open_service
from strata.service.pooling import PoolingService
from strata.service.service import Service, SharedCache
from strata.service.stream import EventStream

__all__ = ["AnyService", "EventStream", "PoolingService", "Service", "SharedCache", "open_service"]
