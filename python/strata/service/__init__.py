from strata.service.service import Service
from strata.service.stream import EventStream

__all__ = ["EventStream", "Service"]
