"""Scoring the tiers on a text, as if a model had generated it. The counts are those of llama-lookup-stats."""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun._lookup import LONGEST_DRAFT
from forerun.drafting.tiers import Tiers
from forerun.errors import InputError


@dataclass
class Replay:
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0  # drafting and context updates, without folding into the dynamic tier


def replay(tiers: Tiers, tokens: Sequence[int], chunk_size: int, limit: int) -> Replay:
    """Treats each chunk as one request, which teaches the dynamic tier. Like llama.cpp, it leaves out the last one."""
    if limit > LONGEST_DRAFT:
        raise InputError(f"a draft has at most {LONGEST_DRAFT} tokens, not {limit}")
    if len(tokens) <= chunk_size:
        raise InputError(f"the text has {len(tokens)} tokens, and a replay needs more than one context of {chunk_size}")
    result = Replay()
    history = tiers.begin([])
    for start in range(0, len(tokens) - chunk_size, chunk_size):
        drafted, accepted, seconds = history.replay(tokens[start : start + chunk_size], limit)
        history.finish()
        result.drafted += drafted
        result.accepted += accepted
        result.seconds += seconds
    return result
