"""The three n-gram tiers: a request's own context, what earlier requests taught, and a corpus."""

import logging
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from forerun import _lookup
from forerun._lookup import History, Table
from forerun.backends.resources import tell_of_forks
from forerun.drafting.cache_files import CacheFile, VocabularyId, add_to_cache, destination, errors_naming

__all__ = ["CONTEXT_BYTES", "DYNAMIC_BYTES", "History", "Tiers"]

# At its cap a tier forgets its rarest keys until half is free, and goes on learning. A token costs at most 256 bytes.
CONTEXT_BYTES = 64 << 20
DYNAMIC_BYTES = 256 << 20

_log = logging.getLogger(__name__)


class Tiers:
    """The static and dynamic tiers, which all requests share. Each call on them is atomic, under the GIL.

    `static` must exist. `dynamic` is read now if it exists, and is what `save` adds to.
    """

    def __init__(
        self,
        vocab_size: int,
        fingerprint: bytes,
        *,
        static: Path | None = None,
        dynamic: Path | None = None,
        dynamic_bytes: int = DYNAMIC_BYTES,
        context_bytes: int = CONTEXT_BYTES,
    ) -> None:
        self._vocabulary = VocabularyId.of(vocab_size, fingerprint)
        self._context_bytes, self._dynamic_bytes = context_bytes, dynamic_bytes
        self._path = destination(dynamic) if dynamic else None
        self._unsaved, self._saving = Table(dynamic_bytes), threading.Lock()  # the counts outlast a save that fails

        learned = Table(dynamic_bytes)
        if self._path and self._path.exists():
            learned = CacheFile(self._path).table(self._vocabulary, dynamic_bytes)
            if learned.forgotten_keys:
                _log.warning("%s exceeds the dynamic tier's cap: %d rare keys dropped", dynamic, learned.forgotten_keys)

        index = CacheFile(static).index(self._vocabulary) if static else memoryview(Table(0).pack_index())
        with errors_naming(static) if static else nullcontext():
            self._native = _lookup.Tiers(vocab_size, index, learned, self._path is not None)
        if self._path:
            tell_of_forks(self)

    def after_fork(self) -> None:
        """What the parent has learned is the parent's to save."""
        self._native.take_unsaved()
        self._unsaved, self._saving = Table(self._dynamic_bytes), threading.Lock()

    def begin(self, prompt: Sequence[int]) -> History:
        """One request's history, whose context tier knows `prompt` and nothing else."""
        history = self._native.begin(self._context_bytes)
        history.extend(prompt)
        return history

    def save(self) -> None:
        """Adds what has been learned since the last save to the dynamic tier's file, if it has one."""
        if self._path:
            with self._saving:
                self._unsaved.merge(self._native.take_unsaved())
                add_to_cache(self._path, self._unsaved, self._vocabulary, self._dynamic_bytes)
                self._unsaved = Table(self._dynamic_bytes)
