"""Segments and checkpoints, in RAM and in files, under budgets.

Thread: the engine's, and those that write and read files.
May import: the Rust core, monitor and system, and never records.
"""
