"""Frontier records and stored documents: indexed in RAM, and journalled to SQLite.

Thread: any, under a lock.
May import: the Rust core, and never state.
"""
