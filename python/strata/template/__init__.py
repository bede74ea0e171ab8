"""One chat template: running it, probing what it can do, and shaping messages for it.

Thread: probed on the main one at start-up, then any.
May import: dialects.
"""

from strata.template.format import ChatFormat, load_format

__all__ = ["ChatFormat", "load_format"]
