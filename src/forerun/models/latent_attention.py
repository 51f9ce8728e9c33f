"""Multi-head latent attention.

All heads' keys and values are products of one short vector, the latent. Only that is cached, with one small key for
rope. Each head's two products move to the other side of attention: onto its query, and onto its result.
"""

import copy
from typing import NamedTuple

from forerun.formats.gguf import Tensor
from forerun.graph import ops
from forerun.graph.ops import Op, Rotation
from forerun.models.blocks import Architecture, Block


class _Expansions(NamedTuple):
    to_latent: Tensor  # (heads, rank, key size): takes a query to the latent's space
    to_values: Tensor  # (heads, rows, rank)
    value_rows: range


def latent_attention(model: Architecture, block: Block, x: Op, turns: Rotation, sharpening: float) -> Op:
    """`sharpening` multiplies the scores."""
    parameters, turned = model.parameters, 2 * len(turns.frequencies)
    rank = parameters.size("attention.kv_lora_rank")
    head_size = parameters.size("attention.key_length_mla", model.head_size)
    if block.window or not model.causal:
        setting = "attention.sliding_window" if block.window else "attention.causal = false"
        raise parameters.error(f"{setting} is not supported with latent attention")
    if head_size <= turned:
        raise parameters.error(f"rope cannot turn {turned} of a latent head's {head_size} dimensions")
    query, rope_query = _queries(model, block, x, model.heads * head_size).split(head_size - turned, turned)
    latent, rope_key = model.linear(f"{block}.attn_kv_a_mqa", x, rank + turned).split(rank, turned)
    to_latent, to_values, value_rows = _expansions(model, block, rank, head_size - turned)

    # Rope turns a head's first dimensions, so those come before the latent.
    size = turned + rank
    key = ops.Rope(ops.Join([rope_key, model.norm(f"{block}.attn_kv_a_norm", latent)]), size, turns)
    query = ops.Rope(ops.Join([rope_query, ops.head_matmul(query, to_latent)], runs=model.heads), size, turns)
    if strength := parameters.number("attention.temperature_scale", 0.0):
        query = ops.ScaleByPosition(query, parameters.size("attention.temperature_length"), strength)
    _, mixed = ops.Attention(query, ops.Cells(key, key, size), sharpening * head_size**-0.5).split(turned, rank)
    return model.linear(f"{block}.attn_output", ops.head_matmul(mixed, to_values, value_rows), model.width)


def _queries(model: Architecture, block: Block, x: Op, width: int) -> Op:
    if not (rank := model.parameters.count("attention.q_lora_rank")):
        return model.linear(f"{block}.attn_q", x, width)
    short = model.norm(f"{block}.attn_q_a_norm", model.linear(f"{block}.attn_q_a", x, rank))
    return model.linear(f"{block}.attn_q_b", short, width)


def _expansions(model: Architecture, block: Block, rank: int, key_size: int) -> _Expansions:
    parameters, heads = model.parameters, model.heads
    if f"{block}.attn_kv_b.weight" not in parameters:
        value_size = parameters.size("attention.value_length_mla")
        to_latent = parameters.tensor(f"{block}.attn_k_b.weight", heads, rank, key_size)
        to_values = parameters.tensor(f"{block}.attn_v_b.weight", heads, value_size, rank)
        return _Expansions(to_latent, to_values, range(value_size))
    # Older files keep both in one matrix. Its keys' half has to be transposed, which quantised blocks cannot be.
    rows = key_size + parameters.size("attention.value_length")
    both = copy.copy(parameters.tensor(f"{block}.attn_kv_b.weight", heads * rows, rank))
    both.shape = heads, rows, rank
    to_latent = Tensor.of(f"{block}.attn_k_b.weight", both.to_float()[:, :key_size].swapaxes(1, 2))
    return _Expansions(to_latent, both, range(key_size, rows))
