from strata.template.format import ChatFormat, load_format

__all__ = ["ChatFormat", "load_format"]
