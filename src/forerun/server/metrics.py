"""Prometheus metrics, under llama-server's names so that its dashboards work."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from forerun.api.model import Model
from forerun.dialects.usage import rate


@dataclass
class Metrics(Collector):
    model: Model

    def collect(self) -> Iterator[Metric]:
        worker, sums = self.model.worker, self.model.worker.totals
        for name, meaning, total in [
            ("prompt_tokens", "Prompt tokens evaluated.", sums.prompt_n),
            ("prompt_tokens_cached", "Prompt tokens reused.", sums.cache_n),
            ("prompt_seconds", "Time from admission to the first token.", sums.prompt_ms / 1e3),
            ("tokens_predicted", "Tokens generated.", sums.predicted_n),
            ("tokens_predicted_seconds", "Time from the first token to the last.", sums.predicted_ms / 1e3),
            ("draft_tokens", "Tokens drafted.", sums.draft_n),
            ("draft_tokens_accepted", "Drafted tokens that were right.", sums.draft_n_accepted),
            ("n_decode", "Steps of the engine.", worker.steps),
        ]:
            yield CounterMetricFamily(f"llamacpp:{name}", meaning, total)
        for name, meaning, value in [
            ("requests_processing", "Generations that have a slot.", len(worker.running)),
            ("requests_deferred", "Generations that wait for one.", worker.deferred),
            ("prompt_tokens_seconds", "Mean prompt speed.", rate(sums.prompt_n, sums.prompt_ms)),
            ("predicted_tokens_seconds", "Mean generation speed.", rate(sums.predicted_n, sums.predicted_ms)),
            ("kv_pages_held", "KV pages that sequences hold.", self.model.runtime.engine.runner.cache.held),
        ]:
            yield GaugeMetricFamily(f"llamacpp:{name}", meaning, value)
