"""All the memory that a plan takes on its device."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from forerun.backends.opencl.cells import Pool
from forerun.backends.opencl.device import Device
from forerun.backends.opencl.launches import Memory, padded
from forerun.backends.opencl.matrices import Slab, slabs_of
from forerun.formats.gguf import Tensor
from forerun.graph.backend import BackendOptions
from forerun.graph.layout import LayerBytes
from forerun.graph.ops import Cells
from forerun.graph.program import Program

_FIRST_UPLOAD_BYTES = 1 << 16


class Store:
    def __init__(self, device: Device, program: Program, options: BackendOptions) -> None:
        self._device, self._program, self._options = device, program, options
        self.upload = Memory(device, _FIRST_UPLOAD_BYTES)
        self.memories = [self.upload]  # all but the pools'
        self.pools: dict[object, Pool] = {}
        self._slabs: dict[Tensor, list[Slab]] = {}
        self._scratch: dict[tuple[int, int], list[Memory]] = defaultdict(list)

    @property
    def layers(self) -> list[LayerBytes]:
        return [LayerBytes(pool.group, pool.page_bytes) for pool in self.pools.values()]

    def scratch(self, rows: int, width: int, live: Collection[Memory]) -> Memory:
        """Only values of one shape share a buffer, so its padding stays zero."""
        made = self._scratch[rows, width]
        if not (memory := next((memory for memory in made if memory not in live), None)):
            made.append(memory := Memory(self._device, 4 * rows * padded(width)))
            self.memories.append(memory)
        return memory

    def constant(self, values: np.ndarray | None, kind: type = np.float32) -> Memory | None:
        if values is None:
            return None
        self.memories.append(Memory(self._device, 4 * values.size, lambda: np.asarray(values, kind)))
        return self.memories[-1]

    def slabs(self, tensor: Tensor) -> list[Slab]:
        if tensor not in self._slabs:
            self._slabs[tensor] = slabs_of(tensor, self._device)
            self.memories += (slab.memory for slab in self._slabs[tensor])
        return self._slabs[tensor]

    def pool(self, cells: Cells) -> Pool:
        key = cells if cells.kept else (cells.key.width, cells.head_size)
        if key not in self.pools:
            self.pools[key] = Pool(cells, self._program, self._options, self._device)
        return self.pools[key]
