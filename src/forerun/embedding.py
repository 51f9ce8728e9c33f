"""Computes embeddings and reranking scores."""

from collections import deque
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from forerun.cache.scope import EVERYONE, Scope
from forerun.engine.embedding import EmbeddingInput, EmbeddingTask
from forerun.errors import ContextOverflowError, InputError, naming
from forerun.graph.ops import Floats
from forerun.graph.program import HIDDEN, LOGITS
from forerun.models.encoder import PROJECTED
from forerun.runtime import Runtime

POOLINGS = "none", "mean", "cls", "last", "rank"  # in the order of their numbers in a file
HIGHEST_NORM = 1024
_INT16_RANGE = 32760


class Embedder:
    """All inputs are checked before any is evaluated. A result does not depend on the other inputs."""

    def __init__(self, runtime: Runtime, pooling: str | None = None, scope: Scope = EVERYONE) -> None:
        self._runtime, self._scope, program = runtime, scope, runtime.program
        if pooling is not None and str(pooling).lower() not in POOLINGS:
            raise InputError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r:.40}")
        if str(pooling).lower() == "rank" and not self.can_rank:
            raise InputError("pooling rank takes a cross-encoder of the BERT family, and this model is not one")
        stored = runtime.file.get(f"{runtime.file.architecture}.pooling_type", int, 0)
        usual = "rank" if self.can_rank else "mean" if program.encodes else "last"
        self.pooling = str(pooling).lower() if pooling else POOLINGS[stored] if 0 < stored < len(POOLINGS) else usual

    @property
    def can_rank(self) -> bool:
        program = self._runtime.program
        return program.encodes and program.has_head and PROJECTED not in program.outputs

    def inputs(self, texts: Sequence[Any], field: str, *, truncate: bool = False) -> list[EmbeddingInput]:
        """Each of `texts` is a list of ids, or a string in which a control token's spelling stays text."""
        if self._runtime.program.source:
            raise InputError("an encoder-decoder model gives no embeddings")
        if self.pooling == "rank":
            use = "rerank with it, or choose" if self.can_rank else "forerun cannot rerank with a decoder, so choose"
            raise InputError(f"this model ranks documents: {use} another pooling")
        inputs = []
        for index, text in enumerate(texts):
            with naming(f"{field}[{index}]"):
                if isinstance(text, str | list | tuple) and not text:
                    raise InputError("it is empty")
                tokenizer, limits = self._runtime.tokenizer, self._runtime.limits
                if isinstance(text, str):
                    tokens = tokenizer.encode(text, add_special=True, parse_special=False)
                else:
                    tokens = limits.token_ids(text)
                tokens = self._fitted(tokens, truncate)
            whole = range(len(tokens))
            wanted = {"cls": whole[:1], "last": whole[-1:]}.get(self.pooling, whole)
            # In a decoder, what follows the first token cannot change it.
            inputs.append(EmbeddingInput(tokens if self._runtime.program.encodes else tokens[: wanted.stop], wanted))
        return inputs

    def pairs(
        self, query: str, documents: Sequence[str], field: str = "documents", *, truncate: bool = False
    ) -> list[EmbeddingInput]:
        self.check_query(query)
        inputs = []
        for index, document in enumerate(documents):
            with naming(f"{field}[{index}]"):
                if not isinstance(document, str) or not document:
                    raise InputError("it is empty" if document == "" else "it must be a text")
                first, second = self._runtime.tokenizer.encode_pair(query, document)
                tokens = self._fitted(first + second, truncate)
            inputs.append(EmbeddingInput(tokens, range(1), len(first)))
        return inputs

    def check_query(self, query: str) -> None:
        """A query is never cut, so it must leave room for a token of a document."""
        if not self.can_rank:
            raise InputError("this model does not rank documents: that takes a cross-encoder of the BERT family")
        if not isinstance(query, str) or not query:
            raise InputError("query must be a text that is not empty", field="query")
        with naming("query"):
            size, most = sum(map(len, self._runtime.tokenizer.encode_pair(query, ""))), self._runtime.n_ctx
            if size >= most:
                raise ContextOverflowError(
                    f"it has {size} tokens, and the maximum context length is {most} with a document"
                )

    def vectors(self, inputs: Sequence[EmbeddingInput], norm: int = 2) -> Iterator[Floats | None]:
        """A vector for each input, or a matrix without pooling. None comes between two steps, where work can stop."""
        if not isinstance(norm, Integral) or not -1 <= norm <= HIGHEST_NORM:
            raise InputError(f"the norm must be a whole number from -1 to {HIGHEST_NORM}, not {norm!r:.40}")
        projected = self.pooling != "none" and PROJECTED in self._runtime.program.outputs
        for rows in self._evaluate(inputs, LOGITS if projected else HIDDEN):
            yield rows if rows is None else normalized(rows if self.pooling == "none" else rows.mean(axis=0), norm)

    def scores(self, inputs: Sequence[EmbeddingInput]) -> Iterator[float | None]:
        """The first output of the model's head."""
        return (None if rows is None else float(rows[0, 0]) for rows in self._evaluate(inputs, LOGITS))

    def _evaluate(self, inputs: Sequence[EmbeddingInput], output_name: str) -> Iterator[Floats | None]:
        """Each input's rows in order, and None after each step. Only two steps' worth are with the engine at a time."""
        engine, whole = self._runtime.engine, self._runtime.program.encodes
        tasks, coming, queued = deque[EmbeddingTask](), iter(inputs), 0
        try:
            while True:
                while queued < 2 * engine.runner.step_rows and (given := next(coming, None)):
                    tasks.append(EmbeddingTask(given, self._scope, output_name, whole=whole))
                    queued += len(given.tokens)
                    engine.submit([tasks[-1]])
                if not tasks:
                    return
                with engine.lock.alone(unless=lambda: tasks[0].outcome) as needed:
                    if needed:
                        engine.step()
                while tasks and tasks[0].outcome:
                    queued -= len(tasks[0].tokens)
                    yield tasks.popleft().result()
                yield None
        finally:
            for task in tasks:
                task.cancelled = True

    def _fitted(self, tokens: list[int], truncate: bool) -> list[int]:
        tokenizer, most = self._runtime.tokenizer, self._runtime.n_ctx
        if not tokens:
            raise InputError("it has no tokens")
        if len(tokens) <= most:
            return tokens
        if not truncate:
            raise ContextOverflowError(f"it has {len(tokens)} tokens, and the maximum context length is {most}")
        return [*tokens[: most - 1], tokens[-1] if tokens[-1] in (tokenizer.sep, tokenizer.eos) else tokens[most - 1]]


def normalized(values: Floats, norm: int) -> Floats:
    """As in llama.cpp, -1 is none, 0 fits the largest value to 16 bits, and any other is that p-norm."""
    if norm < 0:
        return values
    tiny = np.float32(1e-30)
    result: Floats = values / np.maximum(np.abs(values).max(axis=-1, keepdims=True), tiny)  # so no power overflows
    result /= np.maximum(np.linalg.norm(result, norm, axis=-1, keepdims=True), tiny) if norm else 1 / _INT16_RANGE
    return result
