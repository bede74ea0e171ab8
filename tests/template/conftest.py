from datetime import date

import pytest


@pytest.fixture(autouse=True)
def no_midnight(monkeypatch):
    """A conversation keeps its first date, where the template's own rendering would move on."""

    class Fixed(date):
        @classmethod
        def today(cls):
            return date(2026, 3, 14)

    for module in ("strata.prompt.builder", "tests.template.rig"):
        monkeypatch.setattr(f"{module}.date", Fixed)
