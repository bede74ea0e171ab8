"""An image as a mark in a text, as ids among the tokens, and as pixels.

Thread: any.
May import: only the shared types.
"""
