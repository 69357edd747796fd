"""`/metrics`: the daemon's counters, and gauges that are computed for each request."""

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest

from ..logs import METRICS
from .view import View

ProcessCollector(registry=METRICS)


def render_metrics(view: View) -> bytes:
    """The counters are of all names together, so they are only for a token that has them all."""
    gauges, tiers = CollectorRegistry(), view.memory()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"streamer_{name}", meaning, labels, registry=gauges)

    for figure, meaning in (("budget", "The most weights held."), ("used", "Weights held.")):
        memory = gauge(f"memory_{figure}_bytes", meaning, "tier")
        for tier, use in tiers.items():
            if use:
                memory.labels(tier).set(use[figure])
    reserve = (tiers["host"] or {}).get("reserve", 0)
    gauge("memory_reserve_bytes", "Memory that is ready for a load.").set(reserve)
    models = gauge("models", "Models listed.", "state")
    for state in ("loading", "ready", "failed"):
        models.labels(state).set(sum(model.state == state for model in view.models))
    sizes = gauge("model_bytes", "A ready model's size.", "name", "id", "tier")
    clients = gauge("model_clients", "Its attachments.", "name", "id", "tier")
    versions = gauge("model_version", "The published version that a name has.", "name")
    for alias in view.listed():
        if (model := alias.model).state == "ready":
            sizes.labels(alias.name, model.id, model.tier).set(model.info.bytes)
            clients.labels(alias.name, model.id, model.tier).set(view.clients_of(model))
            if model.info.version is not None:
                versions.labels(alias.name).set(model.info.version)
    behind = gauge("follow_versions_behind", "How far a name is behind its channel.", "name")
    failing = gauge("follow_failing", "1 while its channel or newest version fails.", "name")
    for name, following in view.following().items():
        behind.labels(name).set(following.behind)
        failing.labels(name).set(following.error is not None)
    counters = generate_latest(METRICS) if view.rights.has_all_names else b""
    return counters + generate_latest(gauges)
