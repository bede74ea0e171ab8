"""The HTTP protocols: each turns a body into a `Request`, and a reply's events into its format."""

from strata.api.app import create_app

__all__ = ["create_app"]
