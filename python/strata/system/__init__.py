"""The machine: its cores and memory, signals, the listening socket and back ends.

Thread: any.
May import: only the shared types.
"""
