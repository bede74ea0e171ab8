"""The service that fits a model."""

from strata.llama.files import purpose_of
from strata.monitor import Monitor
from strata.service.pooling import PoolingService
from strata.service.service import Service, SharedCache
from strata.settings import Settings
from strata.store.folders import FolderLock

AnyService = Service | PoolingService


def open_service(
    settings: Settings, monitor: Monitor, cache: FolderLock | SharedCache | None = None
) -> AnyService:
    purpose = purpose_of(settings.model, settings.embeddings, settings.pooling)
    if purpose.kind == "chat":
        return Service(settings, monitor, cache)
    return PoolingService(settings, monitor, purpose)
