"""Reads a reply as it arrives: text in, reasoning, visible text and calls out.

Thread: a parser belongs to its reply, on the engine's.
May import: the rows and `schema`.
"""
