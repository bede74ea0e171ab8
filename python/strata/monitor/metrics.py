"""Prometheus metrics. No label is chosen by a client or names one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from strata.events import Finished
from strata.monitor.stats import CacheUsage, EngineStats

# From a warm tool round on a GPU to a cold prefill of a full context on a CPU.
SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_BEFORE_A_MODEL = "refused_requests", "dropped_connections"


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._requests = self._counter("requests", "Requests that ended", "route", "outcome")
        self.refused = self._counter("refused_requests", "Requests never queued", "cause")
        self.dropped = self._counter("dropped_connections", "Connections cut off", "cause")
        self._cached = self._counter("cached_tokens", "Prompt tokens taken from the cache")
        self._prefilled = self._counter("read_tokens", "Prompt tokens evaluated, re-reads included")
        self._reread = self._counter("reread_tokens", "Prompt tokens evaluated beyond the floor")
        self._missed = self._counter("miss_tokens", "Re-read tokens by their cause", "cause")
        self.read_ahead = self._counter("read_ahead_tokens", "Tokens evaluated while idle")
        self._reply = self._counter("reply_tokens", "Tokens of replies")
        self._drafted = self._counter("drafted_tokens", "Tokens evaluated on a guess")
        self._accepted = self._counter("accepted_tokens", "Drafted tokens that were then sampled")
        self._repairs = self._counter("repairs", "Slips of the model's that were repaired", "kind")
        self._broken = self._counter("broken_calls", "Calls that could not be read", "kind")
        self._first_token = self._histogram("time_to_first_token_seconds", "Time to first token")
        self._waited = self._histogram("queue_seconds", "Time spent in the queue")

    def finished(self, route: str, finished: Finished) -> None:
        report = finished.report
        self._requests.labels(route, finished.reason).inc()
        self._cached.inc(report.cached_tokens)
        self._prefilled.inc(report.read_tokens)
        self._reread.inc(report.reread_tokens)
        for miss in report.misses:
            self._missed.labels(miss.cause).inc(miss.tokens)
        self._reply.inc(len(finished.reply_ids))
        self._drafted.inc(finished.drafted_tokens)
        self._accepted.inc(finished.accepted_tokens)
        for repair in report.repairs:
            self._repairs.labels(repair.kind).inc()
        for call in report.broken_calls:
            self._broken.labels(call.kind).inc()
        self._waited.observe(finished.timings.queue_seconds)
        self._first_token.observe(finished.timings.first_token_seconds)

    def abandoned(self, route: str, outcome: str, prefilled_tokens: int) -> None:
        self._requests.labels(route, outcome).inc()
        self._prefilled.inc(prefilled_tokens)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(name, help, labels, namespace="strata", registry=self.registry)

    def _histogram(self, name: str, help: str) -> Histogram:
        return Histogram(
            name, help, namespace="strata", registry=self.registry, buckets=SECONDS_BUCKETS
        )


def exposition(
    sources: Iterable[tuple[str, Metrics, EngineStats | None]], cache: CacheUsage, *, labelled: bool
) -> bytes:
    """Everything, in Prometheus's text format. A source is a model, with stats if it is loaded."""
    budgets = cache.ram_budget_bytes, cache.disk_budget_bytes
    loaded = GaugeMetricFamily("strata_model_loaded", "1 while it is loaded", labels=["model"])
    shared = (
        loaded,
        _by_tier("cache_bytes", "Cached state", cache.ram_bytes, cache.disk_bytes),
        _by_tier("cache_budget_bytes", "Room for cached state", *budgets),
    )
    families = {family.name: family for family in shared}
    for model, metrics, stats in sources:
        if model:
            loaded.add_metric([model], stats is not None)
        label = {"model": model} if labelled else {}
        for own in (*metrics.registry.collect(), *(_of_engine(stats) if stats else ())):
            # The router itself only refuses.
            if labelled and not model and not own.name.endswith(_BEFORE_A_MODEL):
                continue
            family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
            family.samples += (one._replace(labels=label | one.labels) for one in own.samples)
    return generate_latest(_Collected(families.values()))


@dataclass(frozen=True)
class _Collected(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _of_engine(stats: EngineStats) -> Iterator[Metric]:
    store = stats.store
    yield _gauge("queued_requests", "Requests waiting", stats.queued)
    yield _gauge("running_requests", "Requests running", stats.running)
    yield _gauge("cache_layers", "Segments held", store.segments)
    yield _gauge("cache_checkpoints", "Checkpoints held", store.checkpoints)
    yield _total("cache_evictions", "Segments and checkpoints evicted", store.evictions)
    yield _total("cache_written_bytes", "State written to disk", store.written_bytes)
    yield _total("passes", "Passes of the model", stats.passes)
    yield _total("passes_reused", "Passes that reused llama.cpp's graph", stats.reused_passes)
    yield _total("decode_passes", "Decode passes", stats.decode_passes)
    yield _total("between_passes_seconds", "Time between decode passes", stats.own_seconds)


def _gauge(name: str, help: str, value: float) -> Metric:
    return GaugeMetricFamily(f"strata_{name}", help, value)


def _total(name: str, help: str, value: float) -> Metric:
    return CounterMetricFamily(f"strata_{name}", help, value)


def _by_tier(name: str, help: str, ram_bytes: int, disk_bytes: int) -> Metric:
    family = GaugeMetricFamily(f"strata_{name}", help, labels=["tier"])
    family.add_metric(["ram"], ram_bytes)
    family.add_metric(["disk"], disk_bytes)
    return family
