"""The machine: its cores and memory, signals, the listening socket, back ends, and GGUF headers.

Thread: any.
May import: only the shared types.
"""
