"""A sequence in a file. docs/run.md gives the layout."""

import logging
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128

from forerun.cache.scope import EVERYONE, Scope
from forerun.cache.sequence import Sequence
from forerun.errors import ContextOverflowError, InputError, ModelError
from forerun.formats.atomic import replacing
from forerun.formats.gguf import GGUFFile, Tensor
from forerun.graph.backend import Backend, pages_for
from forerun.graph.batch import Batch
from forerun.graph.chunks import Chunk, Kind
from forerun.graph.ops import Op, Rotation
from forerun.graph.program import Program
from forerun.graph.prompt import EMBEDDED, Prompt
from forerun.graph.state import LOGGED_ROWS, State
from forerun.runner import Runner

_log = logging.getLogger(__name__)

_MAGIC = b"FRNSTAT\x89"
_VERSIONS = _PAGES_ONLY, _WITH_STATES, _WITH_CHUNKS = 1, 2, 3
_LLAMA_CPP_MAGIC = b"nsgg"
_HEADER = struct.Struct("<8sII16s16sQ")  # magic, version, tokens, model, arithmetic, bytes in a page
_STATES = struct.Struct("<IQ")  # from version 2 it follows: the number of recurrent states, and the bytes of one
_CHUNK_COUNT = struct.Struct("<I")  # in version 3 it follows, and the chunks follow the tokens
_CHUNK = struct.Struct("<IIqII")  # first cell, cells, id, kind, columns
_REACH = struct.Struct("<II")  # before each state: the first and the last length that it can go on from
_MOST_STATES = 4
_CHECKSUM = struct.Struct("<Q")


class Identity(NamedTuple):
    model: bytes  # the weights' digest; it must stay as it is for as long as these versions are read
    arithmetic: bytes  # of all else that decides a page's bytes

    @classmethod
    def of(cls, file: GGUFFile, program: Program, backend: Backend) -> Self:
        model = _digest(part for name in sorted(file.tensors) for part in (name, file.tensors[name]))
        fields = (value for op in program.ops for value in (type(op).__name__, *vars(op).values()))
        return cls(model, _digest([backend.arithmetic, *fields]))

    def within(self, scope: Scope) -> Self:
        return self._replace(arithmetic=_digest([self.arithmetic, scope.scales])) if scope.scales else self


def write_state(path: Path, runner: Runner, identity: Identity, sequence: Sequence) -> None:
    if EMBEDDED in sequence.tokens.ids:
        raise InputError("a sequence that holds embedding rows cannot be saved")
    backend, states = runner.backend, _states_to_save(runner, sequence)
    version = _WITH_CHUNKS if sequence.tokens.chunks else _WITH_STATES if backend.slot_count else _PAGES_ONLY
    head = _HEADER.pack(_MAGIC, version, len(sequence), *identity.within(sequence.scope), backend.page_bytes)
    head += _STATES.pack(len(states), backend.slot_count and backend.state(0).size) if version >= _WITH_STATES else b""
    head += _CHUNK_COUNT.pack(len(sequence.tokens.chunks)) if version >= _WITH_CHUNKS else b""
    head += np.maximum(sequence.tokens.ids, EMBEDDED).astype("<i4").tobytes()
    head += b"".join(_CHUNK.pack(at, c.length, c.id, c.kind, c.columns) for at, c in sequence.tokens.chunks.items())
    try:
        with replacing(path.resolve()) as partial, partial.open("wb") as file:
            _write_checked(file, [head])
            _write_checked(file, (backend.read_page(page).data for page in sequence.pages[: pages_for(len(sequence))]))
            for length, state in states:
                _write_checked(file, [_REACH.pack(state.firm, length), backend.state(state.slot).data])
    except OSError as error:
        raise ModelError(f"{path}: the state cannot be saved: {error.strerror}") from None


def read_state(path: Path, runner: Runner, identity: Identity, scope: Scope = EVERYONE) -> Sequence:
    """Adds the file's sequence to the cache, and to its prefix index."""
    try:
        with path.open("rb") as file:
            tokens, arithmetic, states = _read_head(file, runner, identity.model)
            sequence = runner.cache.allocate(tokens, scope)
            try:
                if arithmetic == identity.within(scope).arithmetic:
                    _read_checked(file, _filling(runner.backend, sequence.pages))
                    _read_states(file, runner, sequence, states)
                elif tokens:
                    _log.warning("%s was saved with other settings or kernels; evaluating its tokens again", path)
                    if sequence.tokens.chunks:
                        _log.warning("%s does not hold its images, so only the text before them is used", path)
                        runner.cache.truncate(sequence, min(sequence.tokens.chunks))
                    _recompute(runner, sequence)
            except BaseException:
                runner.cache.release(sequence)
                raise
    except (OSError, ModelError) as error:
        raise ModelError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None
    runner.cache.publish(sequence, finished=True)
    return sequence


def is_current(path: Path, identity: Identity) -> bool:
    """Whether a sound file can be read without evaluating its tokens again."""
    with path.open("rb") as file:
        return _HEADER.unpack(file.read(_HEADER.size))[3:5] == identity


def _states_to_save(runner: Runner, sequence: Sequence) -> list[tuple[int, State]]:
    """The sequence's own, and the last checkpoints before it, from which a prompt that is sent again can go on."""
    found = dict(runner.cache.states.along(sequence.tokens, sequence.scope))
    if sequence.state and sequence.state.reaches(len(sequence)) and sequence.tokens:
        found.setdefault(len(sequence), sequence.state)
    return sorted(found.items())[-_MOST_STATES:]


def _read_head(file: BinaryIO, runner: Runner, model: bytes) -> tuple[Prompt, bytes, int]:
    """Returns the tokens, the arithmetic and the number of recurrent states."""
    head = file.read(_HEADER.size)
    if head.startswith(_LLAMA_CPP_MAGIC):
        raise ModelError("it is llama.cpp's state file, which forerun cannot use; name another file")
    if not head.startswith(_MAGIC) or len(head) < _HEADER.size:
        raise ModelError("it is not a saved state, or its start is damaged")
    _, version, count, saved_model, arithmetic, page_bytes = _HEADER.unpack(head)
    if version not in _VERSIONS:
        raise ModelError(f"the saved state has version {version}, and this release reads up to version {_VERSIONS[-1]}")
    states = state_bytes = chunks = 0
    if version >= _WITH_STATES:
        head += file.read(_STATES.size).ljust(_STATES.size, b"\0")
        states, state_bytes = _STATES.unpack_from(head, _HEADER.size)
    if version >= _WITH_CHUNKS:
        head += file.read(_CHUNK_COUNT.size).ljust(_CHUNK_COUNT.size, b"\0")
        (chunks,) = _CHUNK_COUNT.unpack_from(head, _HEADER.size + _STATES.size)
    body = chunks * _CHUNK.size + pages_for(count) * page_bytes + states * (_REACH.size + state_bytes + _CHECKSUM.size)
    size, expected = os.fstat(file.fileno()).st_size, len(head) + 4 * count + body + 2 * _CHECKSUM.size
    if size != expected:
        raise ModelError(f"the saved state is cut or damaged: it has {size} bytes, not {expected}")
    ids, table = file.read(4 * count), file.read(chunks * _CHUNK.size)
    _check(file, xxh3_64_intdigest(head + ids + table))
    if saved_model != model:
        raise ModelError("the state was saved by another model")
    if count > runner.limits.n_ctx:
        raise ContextOverflowError(f"{file.name}: its {count} tokens do not fit in a context of {runner.limits.n_ctx}")
    tokens = _with_chunks(np.frombuffer(ids, "<i4").tolist(), table)
    return runner.limits.prompt(tokens) if count else tokens, arithmetic, states


def _with_chunks(ids: list[int], table: bytes) -> Prompt:
    prompt = Prompt()
    if min(ids, default=0) < EMBEDDED:
        raise InputError(f"token id {min(ids)} is outside the vocabulary")
    for start, length, key, kind, columns in _CHUNK.iter_unpack(table):
        cells = ids[start : start + length]
        fits = len(prompt) <= start and len(cells) == length and set(cells) == {EMBEDDED}
        if not fits or key >= EMBEDDED or kind >= len(Kind) or length % (columns or 1):
            raise ModelError("the saved state is damaged: an image does not fit its tokens")
        prompt += [*ids[len(prompt) : start], Chunk(key, length, Kind(kind), columns)]
    return prompt + ids[len(prompt) :]


def _write_checked(file: BinaryIO, parts: Iterable[bytes | memoryview]) -> None:
    checksum = xxh3_64()
    for part in parts:
        checksum.update(part)
        file.write(part)
    file.write(_CHECKSUM.pack(checksum.intdigest()))


def _read_checked(file: BinaryIO, targets: Iterable[bytearray | memoryview]) -> None:
    checksum = xxh3_64()
    for target in targets:
        file.readinto(target)  # type: ignore[attr-defined]
        checksum.update(target)
    _check(file, checksum.intdigest())


def _read_states(file: BinaryIO, runner: Runner, sequence: Sequence, count: int) -> None:
    """Makes each a checkpoint, and leaves the last with the sequence."""
    states, tokens, reach = runner.cache.states, sequence.tokens, bytearray(_REACH.size)
    for _ in range(count):
        states.assign(sequence, None)
        sequence.tokens = Prompt()
        states.reserve(sequence)
        if not (state := sequence.state):
            raise ModelError("the saved state is damaged: this model has no recurrent layers")
        _read_checked(file, [reach, runner.backend.state(state.slot).data])
        firm, end = _REACH.unpack(reach)
        if not 0 <= end - firm <= LOGGED_ROWS or end > len(tokens):
            raise ModelError("the saved state is damaged: a recurrent state does not fit its tokens")
        sequence.tokens, state.firm, state.end = tokens[:end], firm, end
        states.checkpoint(sequence)
    sequence.tokens = tokens


def _filling(backend: Backend, pages: list[int]) -> Iterator[memoryview]:
    """Each page gets what the buffer holds when the next is asked for."""
    content = np.empty(backend.page_bytes, np.uint8)
    for page in pages:
        yield content.data
        backend.write_page(page, content)


def _recompute(runner: Runner, sequence: Sequence) -> None:
    tokens, sequence.tokens = sequence.tokens, Prompt()
    if not tokens:
        return
    batch = Batch(runner.limits, len(tokens))
    batch.add(sequence, tokens.ids, "none")
    runner.decode(batch)
    runner.cache.commit(sequence, len(tokens))


def _check(file: BinaryIO, checksum: int) -> None:
    if file.read(_CHECKSUM.size) != _CHECKSUM.pack(checksum):
        raise ModelError("the saved state is damaged: its checksum is wrong")


def _digest(values: Iterable[object]) -> bytes:
    digest = xxh3_128()
    for value in values:
        match value:
            case Tensor():
                digest.update(value.sample())
            case Rotation():
                digest.update(_digest(vars(value).values()))
            case np.ndarray():
                digest.update(value.tobytes())
            case Op():
                pass
            case _:
                digest.update(f"{value}\0".encode(errors="surrogateescape"))
    return digest.digest()
