"""How far a model's predictions lie from a base model's, in llama-perplexity's figures and layout."""

import math
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from forerun.evaluation.estimates import Estimate
from forerun.evaluation.logits_file import DEPTH
from forerun.graph.ops import Floats

HEADING = (
    "chunk             PPL               ln(PPL(Q)/PPL(base))          KL Divergence              Δp RMS"
    "            Same top p"
)
_NAMED_PERCENTILES: dict[float, str] = {100: "Maximum", 50: "Median", 0: "Minimum"}
_PERCENTILES = (100, 99.9, 99, 95, 90, 75, 50, 25, 10, 5, 1, 0.1, 0)


class KLDivergenceStats:
    def __init__(self) -> None:
        self._samples = array("d")

    def add(self, token: int, ours: Floats, base: Floats) -> None:
        """Takes both models' log-probabilities at one position, and the token that stands there."""
        likely = np.flatnonzero(base > -DEPTH)  # the file holds no true value for the others
        divergence = (np.exp(base[likely]) * (base[likely] - ours[likely])).sum(dtype=np.float64)
        self._samples.extend((-ours[token], -base[token], divergence, float(ours.argmax() == base.argmax())))

    def _columns(self) -> tuple[Any, ...]:
        """For each token: its loss, its loss in the base, the divergence, Δp, and whether the top tokens agree."""
        loss, base_loss, divergence, same_top = np.array(self._samples).reshape(-1, 4).T
        return loss, base_loss, divergence, np.exp(-loss) - np.exp(-base_loss), same_top

    def estimates(self) -> dict[str, Estimate]:
        loss, base_loss, divergence, delta_p, same_top = self._columns()
        perplexity, base = Estimate.mean(loss).exp(), Estimate.mean(base_loss).exp()
        # Both models find the same tokens hard, so the error of a difference is taken token by token.
        log_ratio, spread = Estimate.mean(loss - base_loss), perplexity.value * loss - base.value * base_loss
        square = Estimate.mean(delta_p**2)
        rms = math.sqrt(square.value)
        return {
            "perplexity": perplexity,
            "base_perplexity": base,
            "log_ratio": log_ratio,
            "ratio": log_ratio.exp(),
            "difference": Estimate(perplexity.value - base.value, Estimate.mean(spread).error),
            "kl_divergence": Estimate.mean(divergence),
            "delta_p": Estimate.mean(delta_p),
            "delta_p_rms": Estimate(rms, square.error / (2 * rms) if rms else 0.0),
            "same_top": Estimate.mean(same_top),
        }

    def figures(self) -> dict[str, Any]:
        loss, base_loss, divergence, delta_p, _ = self._columns()
        return {
            **{name: estimate._asdict() for name, estimate in self.estimates().items()},
            "correlation": float(np.corrcoef(loss, base_loss)[0, 1]) if loss.std() and base_loss.std() else 0.0,
            "kl_divergence_percentiles": {rank: float(np.percentile(divergence, rank)) for rank in _PERCENTILES},
            "delta_p_percentiles": {rank: float(np.percentile(delta_p, rank)) for rank in _PERCENTILES},
            "scored": len(loss),
        }

    def progress(self, chunk: int) -> str:
        """A line under HEADING."""
        found = self.estimates()
        cells = (
            f"{chunk:4}",
            f"{found['perplexity']:9.4f}",
            *(f"{found[k]:10.5f}" for k in ("log_ratio", "kl_divergence")),
        )
        return "    ".join((*cells, *(f"{found[key].percent():6.3f} %" for key in ("delta_p_rms", "same_top"))))

    def report(self) -> Iterator[str]:
        found, figures = self.estimates(), self.figures()
        yield "====== Perplexity statistics ======"
        yield f"Mean PPL(Q)                   : {found['perplexity']:10.6f}"
        yield f"Mean PPL(base)                : {found['base_perplexity']:10.6f}"
        yield f"Cor(ln(PPL(Q)), ln(PPL(base))): {figures['correlation']:7.2%}"
        yield f"Mean ln(PPL(Q)/PPL(base))     : {found['log_ratio']:10.6f}"
        yield f"Mean PPL(Q)/PPL(base)         : {found['ratio']:10.6f}"
        yield f"Mean PPL(Q)-PPL(base)         : {found['difference']:10.6f}"
        yield "\n====== KL divergence statistics ======"
        yield f"Mean    KLD: {found['kl_divergence']:10.6f}"
        for rank, value in figures["kl_divergence_percentiles"].items():
            if rank not in (25, 75):
                yield f"{_label(rank)} KLD: {value:10.6f}"
        yield "\n====== Token probability statistics ======"
        yield f"Mean    Δp: {_percent(found['delta_p'])}"
        for rank, value in figures["delta_p_percentiles"].items():
            yield f"{_label(rank)} Δp: {value:7.3%}"
        yield f"RMS Δp    : {_percent(found['delta_p_rms'])}"
        yield f"Same top p: {_percent(found['same_top'])}"


def _label(rank: float) -> str:
    return _NAMED_PERCENTILES.get(rank, f"{rank:4.1f}%").ljust(7)


def _percent(estimate: Estimate) -> str:
    return f"{100 * estimate.value:6.3f} ± {100 * estimate.error:5.3f} %"
