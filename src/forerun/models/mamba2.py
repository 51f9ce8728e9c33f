"""The Mamba-2 block, which takes attention's place in hybrid models, and its spelling in checkpoints."""

import math

import numpy as np

from forerun.graph import ops
from forerun.graph.ops import Op
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import Checkpoint, Names
from forerun.models.lazy import LazyTensor
from forerun.models.recurrent import adapt_recurrent, convolution, time_step
from forerun.models.settings import Metadata
from forerun.models.streams import product

MAMBA_NAMES: Names = {
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
}
_SIZES = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}
# transformers 5 writes infinity as an object, since JSON has no number for it.
_NO_LIMIT = [0, math.inf], [0, {"__float__": "Infinity"}]


def mamba(model: Architecture, block: Block, x: Op) -> Op:
    parameters = model.parameters
    taps, state_size, groups, heads = map(parameters.size, _SIZES)
    width, key_width = parameters.size("ssm.inner_size"), groups * state_size
    if heads % groups or width % heads:
        raise parameters.error(f"{heads} recurrent heads do not fit {groups} groups and a width of {width}")

    def floats(name: str, rows: int, columns: int) -> ops.Floats:
        if rows == 1:  # llama-quantize stores a lone row as a vector
            return parameters.vector(f"{block}.{name}", columns)
        return parameters.tensor(f"{block}.{name}", rows, columns).to_float().flatten()

    sizes = width, width + 2 * key_width, heads
    gate, mixed, step = model.linear(f"{block}.ssm_in", x, sum(sizes)).split(*sizes)
    convolved = convolution(parameters, f"{block}.ssm_conv1d", mixed, taps, ops.SILU)
    value, key, query = convolved.split(width, key_width, key_width)  # x, B and C
    step = time_step(parameters, block, step)
    read = ops.SelectiveScan(value, query, key, step, step, floats("ssm_a", heads, 1), state_size, grouped=True)
    gated = ops.Gated(gate, read + product(ops.Constant(floats("ssm_d", heads, 1)), value), ops.SILU)
    weight = floats("ssm_norm.weight", groups, width // groups)
    if groups == 1:
        normed: Op = ops.Norm(gated, weight, model.epsilon)
    else:  # a norm's runs share their weights, and these do not
        normed = product(ops.Constant(weight), ops.Norm(gated, np.ones(width // groups, np.float32), model.epsilon))
    return model.linear(f"{block}.ssm_out", normed, model.width)


def mamba_metadata(checkpoint: Checkpoint) -> Metadata:
    settings = checkpoint.settings
    settings.require("time_step_limit", *_NO_LIMIT)
    return settings.counts(_SIZES) | {"ssm.inner_size": settings.count("mamba_expand") * checkpoint.width}


def adapt_mamba(checkpoint: Checkpoint, name: str, tensor: LazyTensor) -> LazyTensor:
    """GGUF gives each head a row of its own, and each group of the norm."""
    if name in ("ssm_a", "ssm_d"):
        tensor = tensor.map(lambda values: values[:, None])
    elif name == "ssm_norm.weight":
        tensor = LazyTensor.stack(tensor.split(checkpoint.settings.count("mamba_n_groups")))
    return adapt_recurrent(name, tensor)
