"""Segments and checkpoints, in RAM and in files, under budgets.

Thread: the engine's, and the one that writes files.
May import: the Rust core and monitor, and never records.
"""
