"""What the encoders with rope and sliding windows share."""

from dataclasses import replace

from forerun.graph import ops
from forerun.graph.ops import Floats, Op
from forerun.models.blocks import Architecture, Block

PROJECTED = "projected"  # names a program's last output where its head gives the rows to pool, and no scores


class WindowedEncoder(Architecture):
    """A file gives the window as the span around a token, half of it on each side."""

    causal = False

    def attend(self, block: Block, query: Op, cells: ops.Cells, sinks: Floats | None = None) -> Op:
        attention, side = super().attend(block, query, cells, sinks), block.window // 2
        assert isinstance(attention, ops.Attention)
        return replace(attention, window=side + 1, ahead=side) if block.window else attention
