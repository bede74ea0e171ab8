from strata.api.archive import Archive

__all__ = ["Archive"]
