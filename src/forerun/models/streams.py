"""Arithmetic on whole rows, mostly for models that keep several residual streams."""

from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Architecture


def product(factors: Op, x: Op) -> Op:
    """There is a factor for each value, or one for each run of them."""
    return ops.Gated(factors, x, Function("identity"))


def norm_each(model: Architecture, name: str, streams: list[Op]) -> list[Op]:
    """Each stream has its own share of the norm's weights."""
    weights = model.parameters.vector(f"{name}.weight", len(streams) * model.width).reshape(len(streams), -1)
    return [ops.Norm(stream, weight, model.epsilon) for stream, weight in zip(streams, weights, strict=True)]
