"""What the router and a worker tell each other."""

from dataclasses import dataclass, field
from typing import Any

from strata.api.models import Card
from strata.settings import Settings


@dataclass(frozen=True)
class Greeting:
    verbose: bool
    # Of the router's shared objects.
    address: str
    key: bytes
    # Where the worker is to listen.
    socket_path: str


@dataclass(frozen=True)
class CommandLine:
    # What `strata serve` made of it, and the parameters that were typed, as click parsed them.
    options: dict[str, Any]
    typed: dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """A model that the operator has named."""

    card: Card
    # For `settings_from`. None if they are wrong, and the card says how.
    options: dict[str, Any] | None
    loads_at_start: bool = False
    sleep_idle_seconds: float | None = None
    needs_download: bool = False


@dataclass(frozen=True)
class Catalog:
    # The server's own, without a model.
    settings: Settings
    entries: list[Entry]
    # The paths at which a worker takes a POST.
    routes: list[str]


@dataclass(frozen=True)
class Loaded:
    card: Card
    props: dict[str, Any]
    # By device: what it takes, and the system still calls free, such as mapped weights.
    unseen_bytes: dict[str, int] = field(default_factory=dict)
