"""What the operator sees: the log, progress, request lists and metrics.

Thread: any.
May import: only the shared types.
"""

from strata.monitor.console import configure_logging
from strata.monitor.monitor import Monitor

__all__ = ["Monitor", "configure_logging"]
