"""What Strata keeps between requests: model state, which can be recomputed, and records.

Thread: any, under each store's lock; state files are written and read by two of its own.
May import: the Rust core, monitor and system.
"""

from strata._core import Record
from strata.store.records.store import RecordStore
from strata.store.state.budgets import Budgets
from strata.store.state.restore import Restore
from strata.store.state.store import StateStore
from strata.store.state.types import Blob, Body, CheckpointKind, Layout, Match, Segment

__all__ = [
    "Blob",
    "Body",
    "Budgets",
    "CheckpointKind",
    "Layout",
    "Match",
    "Record",
    "RecordStore",
    "Restore",
    "Segment",
    "StateStore",
]
