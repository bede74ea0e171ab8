"""Strata, a local LLM server for coding agents.

The public interface is the `strata` command and its HTTP routes. Of this package only
`__version__` is public: every submodule is private and may change in any release.
"""

from importlib.metadata import version as _version

__version__ = _version("strata-server")
__all__ = ["__version__"]
