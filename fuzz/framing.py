"""Supplies what a mutation cannot: checksums, and the bulk that a header promises."""

import io
import zlib

import numpy as np
from xxhash import xxh3_64_intdigest

from forerun.cache import saved
from forerun.drafting import cache_files
from forerun.graph.layout import pages_for

# Follows a model's header. These bytes are small, finite numbers in every weight type.
WEIGHTS = np.random.default_rng(0).integers(0x20, 0x3D, 1 << 19, np.uint8).tobytes()

_LARGEST_STATE = 1 << 20


def sealed_cache(data: bytes) -> bytes:
    """A cache in our format with its size and both checksums right. Any other input stays as it is."""
    if not data.startswith(cache_files._MAGIC) or len(data) < cache_files._BODY_START:
        return data
    body = data[cache_files._BODY_START :]
    fields = cache_files._HEADER.unpack_from(data)[:-2]
    return cache_files._sealed(cache_files._HEADER.pack(*fields, len(body), zlib.crc32(body))) + body


def filled_state(outline: bytes) -> bytes:
    """An outline is a file's head, the reach of each recurrent state, and a pattern that fills pages and states."""
    head, page_bytes, states, state_bytes = _layout(outline)
    if head + page_bytes + states * (state_bytes + 16) > _LARGEST_STATE:
        return outline
    rest = io.BytesIO(outline[head:])
    reaches = [rest.read(saved._REACH.size).ljust(saved._REACH.size, b"\0") for _ in range(states)]
    pattern = np.frombuffer(rest.read() or b"\0", np.uint8)
    parts = [outline[:head].ljust(head, b"\0"), np.resize(pattern, page_bytes).tobytes()]
    parts += (reach + np.resize(pattern, state_bytes).tobytes() for reach in reaches)
    return b"".join(part + saved._CHECKSUM.pack(xxh3_64_intdigest(part)) for part in parts)


def state_outline(file: bytes) -> bytes:
    head, page_bytes, states, state_bytes = _layout(file)
    first, stride = head + page_bytes + 2 * saved._CHECKSUM.size, saved._REACH.size + state_bytes + saved._CHECKSUM.size
    reaches = (file[first + index * stride :][: saved._REACH.size] for index in range(states))
    return file[:head] + b"".join(reaches) + bytes(8)


def _layout(data: bytes) -> tuple[int, int, int, int]:
    """The bytes of the head and of all pages, the number of recurrent states, and the bytes of one."""
    data, head, states, state_bytes, chunks, groups = data.ljust(128, b"\0"), saved._HEADER.size, 0, 0, 0, 0
    _, version, tokens, _, _, page_bytes = saved._HEADER.unpack_from(data)
    if version >= saved._WITH_STATES:
        states, state_bytes = saved._STATES.unpack_from(data, head)
        head += saved._STATES.size
    if version >= saved._WITH_CHUNKS:
        [chunks] = saved._COUNT.unpack_from(data, head)
        head += saved._COUNT.size
    if version >= saved._WITH_GROUPS:
        [groups] = saved._COUNT.unpack_from(data, head)
        head += saved._COUNT.size
    pages, head = pages_for(tokens), head + 4 * tokens + chunks * saved._CHUNK.size
    all_pages = pages * page_bytes
    while groups and head + saved._GROUP.size <= len(data):
        _, group_bytes = saved._GROUP.unpack_from(data, head)
        groups, head = groups - 1, head + saved._GROUP.size + pages
        all_pages += group_bytes * sum(map(bool, data[head - pages : head]))
    return head, all_pages, states, state_bytes
