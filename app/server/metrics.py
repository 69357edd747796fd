"""`/metrics`: the daemon's counters, and gauges that are computed for each request."""

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest

from ..logs import METRICS
from ..store.registry import Registry

ProcessCollector(registry=METRICS)


def render_metrics(registry: Registry) -> bytes:
    gauges = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"streamer_{name}", meaning, labels, registry=gauges)

    for figure, meaning in (("budget", "The most weights held."), ("used", "Weights held.")):
        memory = gauge(f"memory_{figure}_bytes", meaning, "tier")
        for tier, use in registry.budget.by_tier().items():
            if use:
                memory.labels(tier).set(use[figure])
    models = gauge("models", "Models listed.", "state")
    for state in ("loading", "ready", "failed"):
        models.labels(state).set(sum(model.state == state for model in registry.models))
    sizes = gauge("model_bytes", "A ready model's size.", "name", "id", "tier")
    clients = gauge("model_clients", "Its attachments.", "name", "id", "tier")
    versions = gauge("model_version", "The published version that a name has.", "name")
    for alias in registry.listed():
        if (model := alias.model).state == "ready":
            sizes.labels(alias.name, model.id, model.tier).set(model.info.bytes)
            clients.labels(alias.name, model.id, model.tier).set(model.clients)
            if model.info.version is not None:
                versions.labels(alias.name).set(model.info.version)
    behind = gauge("follow_versions_behind", "How far a name is behind its channel.", "name")
    failing = gauge("follow_failing", "1 while its channel or newest version fails.", "name")
    for name, follow in registry.follows.items():
        behind.labels(name).set(follow.status(registry.aliases.holder(name)).behind)
        failing.labels(name).set(follow.error is not None)
    return generate_latest(METRICS) + generate_latest(gauges)
