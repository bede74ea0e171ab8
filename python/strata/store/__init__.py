"""What Strata keeps between requests: model state, which can be recomputed, and records."""

from strata._core import Record
from strata.store.records import RecordStore
from strata.store.state import Pin, StateStore
from strata.store.values import Blob, CheckpointKind, Layer, Layout, Match, Restore, StoreStats

__all__ = [
    "Blob",
    "CheckpointKind",
    "Layer",
    "Layout",
    "Match",
    "Pin",
    "Record",
    "RecordStore",
    "Restore",
    "StateStore",
    "StoreStats",
]
