"""What the service counts, as Prometheus reads it."""

import re
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from kernelbench_env.scorers import Scorer
from kernelbench_env.verdict import Status, Verdict

_PREFIX = "kernelbench"
_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        registry = self._registry = CollectorRegistry()
        registry.register(self)
        self.open_requests = Gauge(f"{_PREFIX}_open_requests", "Requests queued or running.", registry=registry)
        self.turned_away = Counter(f"{_PREFIX}_turned_away", "Requests that found the queue full.", registry=registry)
        self.abandoned = Counter(f"{_PREFIX}_abandoned", "Requests whose client left.", registry=registry)
        self._verdicts = Counter(f"{_PREFIX}_verdicts", "Verdicts sent.", ["status"], registry=registry)
        self._calls = Counter(f"{_PREFIX}_tool_calls", "Results of tools.", ["depth", "status"], registry=registry)
        self._stages = Histogram(
            f"{_PREFIX}_stage_seconds", "A verdict's time by stage.", ["stage"], buckets=_BUCKETS, registry=registry
        )
        for status in Status:
            self._verdicts.labels(status)

    def count(self, verdict: Verdict) -> None:
        if verdict.depth != "grade":
            self._calls.labels(verdict.depth, verdict.status).inc()
            return
        self._verdicts.labels(verdict.status).inc()
        for stage, seconds in verdict.stage_seconds.items():
            self._stages.labels(stage).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, value in self._scorer.metrics().items():
            yield GaugeMetricFamily(f"{_PREFIX}_scorer_{re.sub(r'[^a-zA-Z0-9]', '_', name)}", name, value)
        states = GaugeMetricFamily(f"{_PREFIX}_device_state", "1 for a device's state.", labels=["device", "state"])
        for device, state in self._scorer.device_states().items():
            states.add_metric([device, state], 1)
        yield states

    def text(self) -> bytes:
        return generate_latest(self._registry)
