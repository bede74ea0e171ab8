"""What the operator sees: the log, progress, request lists and metrics.

Thread: any.
May import: only the shared types.
"""

from strata.monitor.console import configure_logging
from strata.monitor.monitor import Monitor
from strata.monitor.requests import RequestView

__all__ = ["Monitor", "RequestView", "configure_logging"]
