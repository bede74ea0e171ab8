"""Writes the grammar that holds a reply to a dialect's syntax and a request's schemas.

Thread: a worker, as the request is prepared.
May import: the rows, `schema` and parsing.
"""
