"""Prometheus metrics, under llama-server's names so that its dashboards work."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from forerun.engine.request import Timings

# A counter's name and meaning, the field of Timings that it adds up, and that field's unit.
_TOTALS = [
    ("prompt_tokens", "Prompt tokens evaluated.", "prompt_n", 1),
    ("prompt_tokens_cached", "Prompt tokens reused.", "cache_n", 1),
    ("prompt_seconds", "Time from admission to the first token.", "prompt_ms", 1e-3),
    ("tokens_predicted", "Tokens generated.", "predicted_n", 1),
    ("tokens_predicted_seconds", "Time from the first token to the last.", "predicted_ms", 1e-3),
    ("draft_tokens", "Tokens drafted.", "draft_n", 1),
    ("draft_tokens_accepted", "Drafted tokens that were right.", "draft_n_accepted", 1),
]


class Metrics:
    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        self._registry, self._sums = CollectorRegistry(), Timings()
        self._counters = [
            Counter(f"llamacpp:{name}", meaning, registry=self._registry) for name, meaning, *_ in _TOTALS
        ]
        self._steps = Counter("llamacpp:n_decode", "Steps of the engine.", registry=self._registry)
        sums = self._sums
        self.watch("requests_processing", "Generations that have a slot.", running)
        self.watch("requests_deferred", "Generations that wait for one.", waiting)
        self.watch("prompt_tokens_seconds", "Mean prompt speed.", lambda: rate(sums.prompt_n, sums.prompt_ms))
        self.watch(
            "predicted_tokens_seconds", "Mean generation speed.", lambda: rate(sums.predicted_n, sums.predicted_ms)
        )

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"llamacpp:{name}", meaning, registry=self._registry).set_function(read)

    def count_step(self) -> None:
        self._steps.inc()

    def count_request(self, timings: Timings) -> None:
        for counter, (_, _, name, unit) in zip(self._counters, _TOTALS, strict=True):
            counter.inc(unit * getattr(timings, name))
            setattr(self._sums, name, getattr(self._sums, name) + getattr(timings, name))

    def text(self) -> bytes:
        return generate_latest(self._registry)


def rate(tokens: int, milliseconds: float) -> float:
    """Tokens a second."""
    return 1e3 * tokens / milliseconds if milliseconds else 0.0
