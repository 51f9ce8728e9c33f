"""Checks SentencePiece's compiled normalization rules, which some library versions follow without checking bounds."""

import numpy as np

_BLOCK = 256  # a node's children lie within one block of units


def is_valid_charsmap(charsmap: bytes) -> bool:
    """The format is a byte count, a double-array trie of that size, then replacements that each end with NUL."""
    size = int.from_bytes(charsmap[:4], "little")
    replacements = charsmap[4 + size :]
    if not size or size % (4 * _BLOCK) or not replacements.endswith(b"\0"):
        return False
    try:
        replacements.decode()
    except UnicodeDecodeError:
        return False
    units = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64)
    is_value = units >> 31 == 1
    children = np.arange(len(units)) ^ (units >> 10 << np.where(units & 0x200, 8, 0))
    if is_value[0] or (children[~is_value] >= len(units)).any():
        return False
    starts = units[children[~is_value & (units & 0x100 != 0)]] & 0x7FFFFFFF  # of the nodes that end a rule
    if (starts >= len(replacements)).any():
        return False
    return not (np.frombuffer(replacements, np.uint8)[starts] & 0xC0 == 0x80).any()  # none inside a character
