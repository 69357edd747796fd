"""`/metrics`: counters from the log's events, and gauges read when asked for."""

import logging
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client import generate_latest as render
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..logs import LOG
from ..store.budget import Holdings
from ..store.registry import Registry

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics(logging.Handler):
    def __init__(self, registry: Registry, holdings: Holdings) -> None:
        super().__init__()
        self._all = to = CollectorRegistry()
        to.register(_Gauges(registry, holdings))
        ProcessCollector(registry=to)
        self._events = Counter("streamer_events", "Events in the log.", ["event"], registry=to)
        self._failures = Counter("streamer_load_failures", "Failed loads.", ["code"], registry=to)
        self._bytes = Counter("streamer_loaded_bytes", "Weights loaded.", registry=to)
        self._retries = Counter("streamer_read_retries", "Retries in finished loads.", registry=to)
        self._seconds = Histogram(
            "streamer_load_seconds", "How long loads took.", buckets=_SECONDS, registry=to
        )
        LOG.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        fields = vars(record)["fields"]
        self._events.labels(record.msg).inc()
        if record.msg == "failed":
            self._failures.labels(fields["code"]).inc()
        elif record.msg == "loaded":
            self._bytes.inc(fields["bytes"])
            self._retries.inc(fields["retries"])
            self._seconds.observe(fields["seconds"])

    def text(self) -> bytes:
        return render(self._all)


class _Gauges(Collector):
    def __init__(self, registry: Registry, holdings: Holdings) -> None:
        self._registry = registry
        self._holdings = holdings

    def collect(self) -> Iterator[GaugeMetricFamily]:
        tiers = {tier: use for tier, use in self._holdings.by_tier().items() if use}
        for figure, meaning in (("budget", "The most weights held."), ("used", "Weights held.")):
            gauge = GaugeMetricFamily(f"streamer_memory_{figure}_bytes", meaning, labels=["tier"])
            for tier, use in tiers.items():
                gauge.add_metric([tier], use[figure])
            yield gauge
        states = [model.state for model in self._registry.models]
        models = GaugeMetricFamily("streamer_models", "Models listed.", labels=["state"])
        for state in ("loading", "ready", "failed"):
            models.add_metric([state], states.count(state))
        yield models
        names = ["name", "id", "tier"]
        sizes = GaugeMetricFamily("streamer_model_bytes", "A ready model's size.", labels=names)
        clients = GaugeMetricFamily("streamer_model_clients", "Its attachments.", labels=names)
        for label in self._registry.labels:
            if (model := label.model).state == "ready":
                sizes.add_metric([label.name, model.id, model.tier], model.facts.bytes)
                clients.add_metric([label.name, model.id, model.tier], model.clients)
        yield from (sizes, clients)
