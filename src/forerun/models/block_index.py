"""The indexer of block-sparse attention. It scores each block of tokens by one small key, and chooses the best."""

import numpy as np

from forerun.graph import ops
from forerun.graph.ops import Function, Op, Rotation
from forerun.models.blocks import Architecture, Block
from forerun.models.streams import product

MOST_TAPS = 16  # of a convolution in the native core


def choose_blocks(model: Architecture, block: Block, x: Op) -> ops.ChooseBlocks | None:
    """None for a layer that attends to every token."""
    parameters, name = model.parameters, f"{block}.indexer"
    heads, size, budget = (parameters.size(f"attention.indexer.{key}") for key in ("head_count", "key_length", "top_k"))
    if not (length := parameters.count("attention.compress_ratios", 0, block.index)):
        for part in "q_proj", "k_proj", "q_norm", "k_norm":
            parameters.ignore(f"{name}.{part}.weight")
        return None
    if budget % length or length > MOST_TAPS:
        raise parameters.error(
            f"attention.compress_ratios must divide top_k ({budget}) and be at most {MOST_TAPS}, not {length}"
        )
    rotation = model.rotation(block)
    assert rotation is not None
    if 2 * len(rotation.frequencies) > size:
        raise parameters.error(f"rope turns more dimensions than the indexer's keys have ({size})")

    query = ops.Rope(
        model.norm(f"{name}.q_norm", model.linear(f"{name}.q_proj", x, heads * size), size), size, rotation
    )
    # Every token stores the key of a block that would end with it, so that a cell depends on no later token.
    own = model.linear(f"{name}.k_proj", x, size)
    mean = ops.Convolution(own, np.full((length, size), 1 / length, np.float32), function=Function("identity"))
    key = _rope_as_earlier(model.norm(f"{name}.k_norm", mean), rotation, length - 1)
    return ops.ChooseBlocks(query, ops.Cells(key, key, size), length, budget // length)


def _rope_as_earlier(x: Op, rotation: Rotation, distance: int) -> Op:
    """Turns one head by the position of an earlier token. Within a picture, no subtraction gives that position."""
    pairs = len(rotation.frequencies)
    turns = ops.Rope(ops.Constant(np.repeat(np.array([1, 0], np.float32), pairs)), 2 * pairs, rotation)
    delay = np.zeros((distance + 1, 2 * pairs), np.float32)
    delay[0] = 1
    cosines, sines = ops.Convolution(turns, delay, function=Function("identity")).split(pairs, pairs)
    first, second, *unturned = x.split(*filter(None, (pairs, pairs, x.width - 2 * pairs)))
    turned = product(cosines, first) + product(sines, second) * -1, product(cosines, second) + product(sines, first)
    return ops.Join([*turned, *unturned])
