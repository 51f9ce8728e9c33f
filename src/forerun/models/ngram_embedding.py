"""Embeddings of the n-grams that end at each token, found by hashing, and added to the residual streams by a gate."""

import numpy as np

from forerun.formats.gguf import Tensor
from forerun.graph import ops
from forerun.graph.ops import Function, Op
from forerun.models.block_index import MOST_TAPS
from forerun.models.blocks import Architecture, Block
from forerun.models.streams import norm_each, product

_MOST_ROWS = 2**31 - 1
_TABLE = "per_layer_token_embd"


def add_ngrams(model: Architecture, block: Block, streams: list[Op]) -> list[Op]:
    parameters, widths = model.parameters, [model.width] * len(streams)
    longest, taps = parameters.size("ple.ngram_size"), parameters.size("ple.conv_kernel")
    if longest < 2 or max(taps - 1, 1) * longest >= MOST_TAPS:
        raise parameters.error(f"ple.ngram_size {longest} with ple.conv_kernel {taps} is not supported")
    embedded = _embed(model, longest)
    keys = norm_each(
        model, f"{block}.ple_norm_key", model.linear(f"{block}.ple_key", embedded, sum(widths)).split(*widths)
    )
    value = model.linear(f"{block}.ple_value", embedded, model.width)
    scores = map(ops.Dot, keys, norm_each(model, f"{block}.ple_norm_query", streams))
    roots = (ops.Apply(score * model.width**-0.5, Function("signed_root")) for score in scores)
    gated: list[Op] = [ops.Gated(root, value, Function("sigmoid")) for root in roots]

    filters = np.zeros(((taps - 1) * longest + 1, sum(widths)), np.float32)  # the taps lie an n-gram apart
    filters[::longest] = parameters.tensor(f"{block}.ple_conv1d.weight", sum(widths), taps).to_float().T
    recent = ops.Convolution(ops.Join(norm_each(model, f"{block}.ple_norm_conv", gated)), filters).split(*widths)
    return [stream + own + near for stream, own, near in zip(streams, gated, recent, strict=True)]


def _embed(model: Architecture, longest: int) -> Op:
    """Each length of n-gram from 2 on has several heads, and each head its own rows of the table."""
    parameters = model.parameters
    each = parameters.size("ple.heads_per_ngram")
    heads = (longest - 1) * each
    table = parameters.tensor(
        f"{_TABLE}.weight", None, parameters.size("embedding_length_per_layer_input"), most=_MOST_ROWS
    )

    def listed(key: str, count: int) -> list[int]:
        if len(values := parameters.integers(f"ple.{key}")) < count:
            raise parameters.error(f"ple.{key} must list {count} whole numbers")
        return values[:count]

    starts, sizes = listed("head_offsets", heads), listed("head_vocab_sizes", heads)
    if not all(start < start + size <= table.shape[0] for start, size in zip(starts, sizes, strict=True)):
        raise parameters.error(f"ple.head_offsets and ple.head_vocab_sizes do not fit the rows of {_TABLE}.weight")
    multipliers = np.tril(np.tile(np.array(listed("layer_multipliers", longest), np.uint64), (longest, 1)))
    tokens = _last_tokens(model, longest)
    rows = ops.EmbedHashed(tokens, table, multipliers[1:].repeat(each, axis=0), np.array(starts), np.array(sizes))
    scale = parameters.optional(f"{_TABLE}.scale", 1)
    return rows if scale is None else rows * float(scale[0])


def _last_tokens(model: Architecture, count: int) -> Op:
    """The token and those before it. The end-of-text token stands in for all that lie before one, or before the start.

    Tokens pass as their distance from that one, since a convolution takes what lies before the start for 0.
    Every step is exact: float32 holds any token's number.
    """
    parameters, vocab_size = model.parameters, model.table.shape[0]
    end = parameters.count("ple.eos_token_id", vocab_size)
    image = parameters.count("ple.image_token_id") or end
    if max(end, image) >= vocab_size:
        raise parameters.error("ple.eos_token_id and ple.image_token_id must be tokens of the vocabulary")
    distances = Tensor.of("token_numbers", (np.arange(vocab_size, dtype=np.float32) - end)[:, None])
    own = ops.Embed(distances, first=False, stand_in=image)
    delays = np.eye(count, dtype=np.float32)[::-1].copy()
    _, *earlier = ops.Convolution(ops.Join([own] * count), delays, function=Function("identity")).split(*[1] * count)
    tokens = [own, earlier[0]]
    for token in earlier[1:]:
        continues = ops.Apply(product(tokens[-1], tokens[-1]), Function("clamp", 1))
        tokens.append(product(continues, token))
    return ops.Join(tokens) + ops.Constant(np.full(count, end, np.float32))
