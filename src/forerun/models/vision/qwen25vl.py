"""Qwen2.5-VL: Qwen2-VL with RMS norm and a gated feed-forward. In most layers a patch sees only its own window."""

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.models.settings import Metadata
from forerun.models.vision.qwen2vl import QWEN_NAMES, Qwen2Vl, Qwen2VlCheckpoint


class Qwen25VlCheckpoint(Qwen2VlCheckpoint):
    projector = "qwen2.5vl_merger"
    classes = ("Qwen2_5_VLForConditionalGeneration",)
    names = {**QWEN_NAMES, "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
    activations = ("silu",)

    def own_metadata(self) -> Metadata:
        layers, full = (
            self.settings.count("num_hidden_layers"),
            self.settings.get("fullatt_block_indexes", [7, 15, 23, 31]),
        )
        period = next((step for step in range(1, min(layers, 1024) + 1) if full == [*range(step - 1, layers, step)]), 0)
        if not period:
            raise ModelError("config.json: fullatt_block_indexes must be evenly spaced")
        return super().own_metadata() | {"n_wa_pattern": period, "window_size": self.settings.count("window_size", 112)}


class Qwen25Vl(Qwen2Vl):
    checkpoint = Qwen25VlCheckpoint
    layer_norm = False
    harmless_keys = "use_glu_mlp", "use_rms_norm"  # its first converter restated the type

    def arrange(self, rows: int, columns: int) -> tuple[NDArray[np.intp], list[int]]:
        side = max(self.parameters.size("vision.window_size", 112) // (self.patch * self.merge), 1)
        row, column = np.divmod(np.arange(rows * columns), columns)
        windows = row // side * columns + column // side
        return np.argsort(windows, kind="stable"), np.unique(windows, return_counts=True)[1].cumsum().tolist()

    def is_windowed(self, index: int) -> bool:
        return (index + 1) % self.parameters.size("vision.n_wa_pattern") != 0
