"""SmolLM3-3B, downloaded and converted as `strata serve` does it."""

from strata.models import resolve
from strata.settings import Settings
from tests.support.assets import CACHE, SMOLLM3
from tests.support.server import TEST_SETTINGS, serve


def smollm3(quant="Q4_0"):
    return resolve(f"{SMOLLM3}:{quant}", CACHE).path


def serve_without_flags(cache_dir):
    defaults = Settings(model=smollm3())
    unset = {name: getattr(defaults, name) for name in TEST_SETTINGS}
    return serve(defaults.model, cache_dir=cache_dir, alias="local-model", **unset)
