"""What `/metrics` shows. Reading it never waits for a step."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hf_paged.session import Session, Stream

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
COUNTERS = {
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that came from the prefix cache",
    "generated_tokens": "Tokens that were chosen",
    "preemptions": "Sequences that lost their blocks to others",
}


class Metrics(Collector):
    """The figures of the engine cover all users of the model in this process."""

    def __init__(self, session: Session, count_accepted: Callable[[], int]) -> None:
        self._session, self._count_accepted = session, count_accepted
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.requests = Counter(
            "hf_paged_requests", "By status; 499 is a disconnect", ["status"], registry=self.registry
        )
        self.routes = Counter("hf_paged_answers", "By route", ["route", "backend"], registry=self.registry)
        self.first_token, self.per_token = (
            Histogram(f"hf_paged_{name}_seconds", text, registry=self.registry, buckets=SECONDS)
            for name, text in (
                ("time_to_first_token", "From the arrival of a request"),
                ("time_per_output_token", "The mean of a request, after its first token"),
            )
        )

    def observe(self, stream: Stream, arrived_at: float) -> None:
        """For a request that has had its answer."""
        if stream.taken.route:
            self.routes.labels(stream.taken.route, stream.taken.backend or "").inc()
        if (first := stream.first_token_at) is not None:
            self.first_token.observe(first - arrived_at)
            if (longest := max(len(sample.tokens) for row in stream.rows for sample in row.samples or ())) > 1:
                self.per_token.observe((time.monotonic() - first) / (longest - 1))

    def collect(self) -> Iterator[Metric]:
        (running, waiting, blocks, pool_bytes, counters), accepted = self._session.glance(), self._count_accepted()
        for name, text, value in (
            ("sequences_accepted", "Those of open requests, which count towards the limit of the queue", accepted),
            ("sequences_running", "In the engine's batch", running),
            ("sequences_waiting", "In the engine's queue", waiting),
            ("blocks_in_use", "Blocks that live sequences hold", blocks),
            ("pool_bytes", "The size of the KV pool", pool_bytes),
        ):
            yield GaugeMetricFamily(f"hf_paged_{name}", text, value)
        for name, text in COUNTERS.items():
            yield CounterMetricFamily(f"hf_paged_{name}", text, getattr(counters, name))
