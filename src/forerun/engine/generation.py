"""What a request asks for, beside its prompt and its sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from forerun.cache.scope import EVERYONE, Scope
from forerun.engine.windows import SelfExtend, Shift, Window
from forerun.errors import InputError
from forerun.graph.program import Program


@dataclass(frozen=True)
class Scoring:
    """Which log-probabilities a request records."""

    top: int = 0  # alternatives for each token
    prompt: bool = False  # those of the prompt's tokens too, none of which can then come from the cache
    filtered: bool = False  # among what the samplers leave, in place of the model's own


@dataclass(frozen=True)
class GenerationOptions:
    max_tokens: int = -1  # -1: no limit; -2: until the context is full, even with shifting
    stop: str | Sequence[str] = ()
    special: bool | frozenset[int] = False  # whether control tokens are spelled out, or which
    context_shift: bool = False
    n_keep: int = 0
    n_discard: int = 0
    grp_attn_n: int = 1
    grp_attn_w: int = 512
    cfg_negative_prompt: str | Sequence[int] | None = None
    cache_prompt: bool = True
    scope: Scope = EVERYONE
    scoring: Scoring | None = None
    choice: int = 0  # each of a seed's choices has a random stream of its own

    def __post_init__(self) -> None:
        for name, lowest in ("max_tokens", -2), ("n_keep", -1), ("n_discard", 0), ("grp_attn_n", 1), ("grp_attn_w", 1):
            whole(name, getattr(self, name), lowest)
        if not isinstance(self.stops, list | tuple) or not all(isinstance(text, str) for text in self.stops):
            raise InputError("stop must be a string or a list of strings")
        if self.grp_attn_n > 1:
            SelfExtend(self.grp_attn_n, self.grp_attn_w)

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def window(self, program: Program, n_ctx: int, prompt_length: int, adds_bos: bool) -> Window | None:
        if self.grp_attn_n > 1:
            if not program.can_self_extend:
                raise InputError(
                    "self-extend needs a model whose layers all use rope, with no window and no recurrence"
                )
            return SelfExtend(self.grp_attn_n, self.grp_attn_w)
        if not self.context_shift or self.max_tokens == -2:
            return None
        keep = self.n_keep + adds_bos if 0 <= self.n_keep <= prompt_length else prompt_length
        return Shift(n_ctx, keep, program.can_shift, self.n_discard)


def whole(name: str, value: object, lowest: int) -> int:
    if not isinstance(value, Integral) or not lowest <= int(value) < 2**31:
        raise InputError(f"{name} must be a whole number from {lowest} to {2**31 - 1}, not {value!r:.40}")
    return int(value)
