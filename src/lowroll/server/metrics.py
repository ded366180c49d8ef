"""Prometheus metrics, named as vLLM's where they mean the same."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lowroll.engine.core import EngineCore
from lowroll.engine.requests import SampleRequest

_BUCKETS = [0.1 * 2**power for power in range(15)]  # These are seconds, up to 27 minutes.


class ServerMetrics(Collector):
    """One server's registry of metrics. The engine's own are read when they are scraped."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self.registry = registry = CollectorRegistry()
        self.weight_updates = Counter(
            "lowroll:weight_updates", "Updates over HTTP.", ["result"], registry=registry
        )
        self._finished = Counter(
            "lowroll:request_success", "Sequences.", ["finished_reason"], registry=registry
        )
        self._latency = Histogram(
            "lowroll:e2e_request_latency_seconds", "Latency.", buckets=_BUCKETS, registry=registry
        )
        registry.register(self)
        ProcessCollector(registry=registry)

    def observe(self, request: SampleRequest, seconds: float) -> None:
        """Record a request that has ended."""
        self._latency.observe(seconds)
        for sample in request.samples:
            self._finished.labels(sample.rollout.finish_reason if sample.rollout else "error").inc()

    def collect(self) -> Iterator[Metric]:
        scheduler = self._core.scheduler
        stats = scheduler.stats
        usage = 1 - scheduler.pool.num_free / scheduler.pool.num_pages
        for name, meaning, value in (
            ("num_requests_running", "Sequences that hold pages.", len(scheduler.running)),
            ("num_requests_waiting", "Sequences that wait for them.", len(scheduler.waiting)),
            ("kv_cache_usage_perc", "The share of pages in use, up to 1.", usage),
            ("weight_version", "Updates that have landed.", self._core.receiver.version),
        ):
            yield GaugeMetricFamily(f"lowroll:{name}", meaning, value)
        for name, meaning, value in (
            ("generation_tokens", "Tokens sampled.", self._core.num_sampled_tokens),
            ("computed_tokens", "Tokens that went through the model.", stats.computed_tokens),
            ("prefix_cache_hits", "Tokens that the prefix cache served.", stats.cached_tokens),
            ("num_preemptions", "Sequences that were computed again.", stats.preemptions),
        ):
            yield CounterMetricFamily(f"lowroll:{name}", meaning, value)
