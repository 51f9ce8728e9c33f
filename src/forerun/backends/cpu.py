"""The CPU backend: describes a program to the native executor once, and then runs each step in one call."""

import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.fusion import Products, Stage, fuse, results
from forerun.backends.resources import free_memory, usable_cores
from forerun.backends.weights import load_matrices
from forerun.errors import InputError
from forerun.graph import ops
from forerun.graph.backend import PAGE_TOKENS, BackendOptions, pages_for
from forerun.graph.batch import Batch
from forerun.graph.ops import Floats, Op
from forerun.graph.program import Program

_MOST_PAGES = 1 << 18
_PROMPT_ROWS = 32  # a larger step is bound by arithmetic, not by memory
_REVISION = 1  # raise it with any change to the bits or the layout of a page, so that saved states are recomputed
_EMPTY = np.empty(0, np.float32)


class CpuBackend:
    def __init__(self, program: Program, options: BackendOptions) -> None:
        self.kernel_set = os.environ.get("FORERUN_ISA", "").strip().lower() or _native.kernel_sets()[-1]
        self.threads = options.threads or usable_cores()
        self.arithmetic = f"cpu {_REVISION} {options.key_type} {options.value_type}"
        self._batch_threads = options.batch_threads or self.threads
        self._vocab_size, self._states = program.vocab_size, list(program.states.values())
        try:
            threads = max(self.threads, self._batch_threads)
            self.executor = _native.Executor(self.kernel_set, threads, options.step_rows, options.spin_microseconds)
            _Builder(self.executor, program, options).build()
        except ValueError as error:
            raise InputError(str(error)) from None

        page_bytes = max(self.executor.page_bytes, 1)
        self.token_bytes = page_bytes // PAGE_TOKENS
        if options.cache_bytes is None:
            pages = max(free_memory() // 2 // page_bytes, pages_for(options.n_ctx))
        else:
            pages = options.cache_bytes // page_bytes
        if not pages:
            raise InputError(f"the KV cache is too small for one page, which takes {page_bytes / 2**20:.1f} MiB")
        self.page_count = min(pages, _MOST_PAGES)
        self.executor.allocate_pages(self.page_count)

    def threads_for(self, rows: int) -> int:
        return self._batch_threads if rows > _PROMPT_ROWS else self.threads

    def run(self, batch: Batch) -> Floats:
        tokens: list[int] = []
        outputs: list[int] = []
        for span in batch:
            outputs += (len(tokens) + offset for offset in span.outputs)
            tokens += span.tokens
        given = [span.embeddings for span in batch if span.embeddings is not None]
        spans = [(span.start, len(span.tokens), span.sequence.pages, span.sequence.lag) for span in batch]
        logits = np.empty((len(outputs), self._vocab_size), np.float32)
        self.executor.use_threads(self.threads_for(len(tokens)))
        self.executor.run(tokens, np.concatenate(given) if given else _EMPTY, spans, outputs, logits)
        return logits

    def copy_page(self, source: int, target: int) -> None:
        self.executor.copy_page(source, target)

    def page(self, index: int) -> NDArray[np.uint8]:
        return self.executor.page(index)

    def move_cells(self, pages: Sequence[int], source: int, target: int, deltas: Sequence[int]) -> None:
        for layer, state in enumerate(self._states):
            rotation = state.rotation or ops.Rotation(_EMPTY, interleaved=False)
            self.executor.move_cells(layer, rotation.frequencies, rotation.interleaved, pages, source, target, deltas)


class _Builder:
    """Gives each value a buffer, which is used again after the value's last reader, and appends the operations."""

    def __init__(self, executor: _native.Executor, program: Program, options: BackendOptions) -> None:
        self._executor, self._program, self._options = executor, program, options
        self._matrices = load_matrices(executor, program, options.repack)
        self._buffers: dict[Op, int] = {}
        self._turns: dict[ops.Rotation, int] = {}

    def build(self) -> None:
        stages = fuse(self._program)
        last_read = {value: index for index, stage in enumerate(stages) for value in stage.inputs}
        # After this stage no row affects another, so only the rows that want logits go on.
        last_mixing = max(index for index, stage in enumerate(stages) if isinstance(stage, ops.Embed | ops.Attention))
        logits, spare = self._program.ops[-1], dict[int, list[int]]()
        for index, stage in enumerate(stages):
            for value in results(stage):
                if value is not logits:
                    unused = spare.get(value.width)
                    self._buffers[value] = unused.pop() if unused else self._executor.buffer(value.width)
            self._append(stage)
            for value in dict.fromkeys(stage.inputs):
                if last_read[value] == index:
                    spare.setdefault(value.width, []).append(self._buffers.pop(value))
            if index == last_mixing:
                self._buffers[logits] = self._executor.select_outputs(list(self._buffers.values()), logits.width)

    def _append(self, stage: Stage) -> None:
        executor, at = self._executor, self._buffers
        match stage:
            case Products():
                self._append_products(stage)
            case ops.Embed(table):
                executor.embed(self._matrices[table], at[stage])
            case ops.RMSNorm(x, weight, epsilon):
                executor.rms_norm(at[x], weight, epsilon, at[stage])
            case ops.Rope(x, head_size, rotation):
                if rotation not in self._turns:
                    self._turns[rotation] = executor.buffer(4 * len(rotation.frequencies))
                    executor.rope_turns(
                        rotation.frequencies, rotation.scale, rotation.interleaved, self._turns[rotation]
                    )
                executor.rope(at[x], self._turns[rotation], head_size, rotation.interleaved, at[stage])
            case ops.Attention(query, key, value, head_size, scale):
                types = self._options.key_type, self._options.value_type
                executor.attention(at[query], at[key], at[value], head_size, scale, *types, at[stage])
            case ops.SwiGLU(gate, up):
                executor.swiglu(at[gate], at[up], at[stage])
            case ops.Add(left, right):
                executor.add(at[left], at[right], at[stage])
            case _:
                raise NotImplementedError(type(stage).__name__)

    def _append_products(self, stage: Products) -> None:
        at, matrices = self._buffers, self._matrices
        weights = [product.weight for p in stage.projections for product in (p.gate, p.product) if product]
        name = "+".join(weight.name.removesuffix(".weight").rpartition(".")[2] for weight in weights)
        projections = [
            (
                matrices[p.product.weight],
                at[p.result],
                p.product.bias,
                at[p.residual] if p.residual else None,
                matrices[p.gate.weight] if p.gate else None,
            )
            for p in stage.projections
        ]
        norm = (stage.norm.weight, stage.norm.epsilon) if stage.norm else None
        self._executor.matmul(name, at[stage.x], norm, projections)
