"""What the operator sees: the log, progress of long reads, request lists and metrics."""

from strata.monitor.console import configure_logging
from strata.monitor.monitor import Monitor
from strata.monitor.requests import RequestView

__all__ = ["Monitor", "RequestView", "configure_logging"]
