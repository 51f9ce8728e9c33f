"""One step's input."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from forerun.errors import ContextOverflowError, InputError
from forerun.graph.ops import Floats
from forerun.graph.state import State

EMBEDDED = -1  # stands in a token list for a row that was given as an embedding


class Paged(Protocol):
    """A sequence, as far as a batch and a backend know it."""

    pages: list[int]
    lag: int  # how far the position of a new entry is behind its index
    state: State | None

    @property
    def scales(self) -> tuple[float, ...] | None:
        """What `ops.Scales` gives for it, if not the usual."""

    def __len__(self) -> int:
        """The number of committed tokens."""


@dataclass(frozen=True)
class Span:
    """Consecutive entries of one sequence."""

    sequence: Paged
    start: int  # the first entry's index in the sequence
    tokens: tuple[int, ...]
    embeddings: Floats | None  # (len(tokens), width), when the tokens are EMBEDDED
    outputs: tuple[int, ...]  # the entries that want logits, as ascending offsets into `tokens`

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def cut(self, begin: int, end: int) -> "Span":
        embeddings = None if self.embeddings is None else self.embeddings[begin:end]
        outputs = tuple(offset - begin for offset in self.outputs if begin <= offset < end)
        return Span(self.sequence, self.start + begin, self.tokens[begin:end], embeddings, outputs)


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    embedding_width: int
    n_ctx: int

    def token_ids(self, tokens: ArrayLike) -> list[int]:
        """Checks and copies a caller's token ids."""
        ids = _array(tokens)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError("expected a flat list of whole numbers as token ids")
        checked: list[int] = ids.tolist()
        if min(checked) < 0 or max(checked) >= self.vocab_size:
            wrong = next(token for token in checked if not 0 <= token < self.vocab_size)
            raise InputError(f"token id {wrong} is outside the vocabulary of {self.vocab_size}")
        return checked


class Batch:
    """Entries to evaluate together, each a token or an embedding row that continues a sequence.

    A batch copies what it is given, and a call that fails leaves it as it was. Positions are never passed in: an
    entry follows its sequence's committed tokens and the sequence's earlier entries in the batch.
    """

    def __init__(self, limits: Limits, capacity: int) -> None:
        self._limits = limits
        self._capacity = capacity
        self._spans: tuple[Span, ...] = ()

    @property
    def capacity(self) -> int:
        return self._capacity

    def __len__(self) -> int:
        return sum(len(span.tokens) for span in self._spans)

    def __iter__(self) -> Iterator[Span]:
        return iter(self._spans)

    def add(self, sequence: Paged, entries: ArrayLike, output: Literal["last", "all", "none"] | int = "last") -> None:
        """Adds token ids, or a matrix of embedding rows. A number as `output` asks for that many last rows."""
        if not hasattr(sequence, "pages"):
            raise InputError(f"expected a sequence of the context, not {sequence!r:.40}")
        array = _array(entries)
        count, embeddings = len(array), None
        if len(self) + count > self._capacity:
            raise InputError(f"the batch holds {len(self)} of {self._capacity} entries, so {count} more do not fit")
        if array.ndim == 2 and array.dtype.kind == "f":
            if array.shape[1] != self._limits.embedding_width:
                raise InputError(f"embedding rows are {array.shape[1]} wide, not {self._limits.embedding_width}")
            tokens, embeddings = [EMBEDDED] * count, array.astype(np.float32, order="C")
            if not np.isfinite(embeddings).all():
                raise InputError("an embedding row holds NaN or infinity")
        else:
            tokens = self._limits.token_ids(array)
        wanted = {"last": 1, "all": count, "none": 0}.get(output) if isinstance(output, str) else output
        if not isinstance(wanted, int | np.integer) or not 0 <= wanted <= count:
            raise InputError(f'output must be "last", "all", "none" or a count up to {count}, not {output!r}')
        start = next((span.end for span in reversed(self._spans) if span.sequence is sequence), len(sequence))
        if start + count > self._limits.n_ctx:
            raise ContextOverflowError(f"{start + count} tokens do not fit in the context of {self._limits.n_ctx}")
        self._spans += (Span(sequence, start, tuple(tokens), embeddings, tuple(range(count - wanted, count))),)

    def request_output(self, sequence: Paged, index: int) -> None:
        """Asks for the logits of the entry that will be the sequence's token number `index`."""
        for at, span in enumerate(self._spans):
            if span.sequence is sequence and index in range(span.start, span.end):
                outputs = tuple(sorted({*span.outputs, int(index) - span.start}))
                flagged = Span(sequence, span.start, span.tokens, span.embeddings, outputs)
                self._spans = (*self._spans[:at], flagged, *self._spans[at + 1 :])
                return
        raise InputError(f"the batch has no entry at index {index} of that sequence")

    def view(self, offset: int, length: int) -> "Batch":
        """A batch of `length` entries from `offset`. Neither batch is affected by what happens to the other."""
        if offset < 0 or length < 1 or offset + length > len(self):
            raise InputError(f"entries {offset} to {offset + length} are not within a batch of {len(self)}")
        view = Batch(self._limits, length)
        for span in self._spans:
            if offset < len(span.tokens) and offset + length > 0:
                view._spans += (span.cut(max(offset, 0), offset + length),)
            offset -= len(span.tokens)
        return view

    def clear(self) -> None:
        self._spans = ()


def _array(entries: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(entries)
    except ValueError:
        raise InputError("expected token ids or embedding rows of one length") from None
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"expected a list with at least one token, not {entries!r:.60}")
    return array
