"""What the recurrent layers of hybrid models share."""

import numpy as np

from forerun.errors import ModelError
from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.blocks import Block
from forerun.models.checkpoint import Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.parameters import Parameters


def convolution(parameters: Parameters, name: str, x: Op, taps: int, function: Function) -> Op:
    if not parameters.flag("attention.causal", True):
        raise parameters.error("attention.causal is false, which is not supported in a model with recurrent layers")
    filters = parameters.tensor(f"{name}.weight", x.width, taps).to_float().T.copy()
    return ops.Convolution(x, filters, bias=parameters.optional(f"{name}.bias", x.width), function=function)


def time_step(parameters: Parameters, block: Block, x: Op) -> Op:
    """How far each head's state decays with this token."""
    return ops.Apply(x + ops.Constant(parameters.vector(f"{block}.ssm_dt.bias", x.width)), Function("softplus"))


def layer_types(checkpoint: Checkpoint, *known: str) -> list[str]:
    """Empty if config.json does not list them."""
    kinds = checkpoint.settings.items("layer_types", checkpoint.layers, str)
    if unknown := [kind for kind in kinds if kind not in known]:
        raise ModelError(f"config.json: layer_types has {unknown[0]!r:.40}, which is not supported")
    return kinds


def adapt_recurrent(name: str, tensor: LazyTensor) -> LazyTensor:
    """GGUF keeps filters as matrices, and the rates of decay in place of their logarithms."""
    if name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        return tensor.map(lambda filters: filters.squeeze(1))
    return tensor.map(lambda logarithms: -np.exp(logarithms)) if name == "ssm_a" else tensor
