"""A list of tokens whose keys and values are in the cache."""

from forerun.engine.scope import EVERYONE, Scope
from forerun.graph.state import State


class Sequence:
    """Made and changed by a `Cache`. Its length is the number of committed tokens."""

    def __init__(self, scope: Scope = EVERYONE) -> None:
        self.scope = scope
        self.tokens: list[int] = []
        self.pending: list[int] = []  # evaluated by the last step, and not yet committed
        self.pages: list[int] = []  # enough for both lists, and perhaps reserved further ahead
        self.published = 0  # how many of the first pages are in the prefix index
        self.edited = False  # its cells were moved, so they are no longer what its tokens alone would give
        self.lag = 0  # how far the position of its next token is behind that token's index
        self.state: State | None = None  # of recurrent layers; it may be behind or ahead of the committed tokens
        self.fallback: State | None = None  # a checkpoint that is kept for this sequence to step back to

    @property
    def scales(self) -> tuple[float, ...] | None:
        return self.scope.scales

    def __len__(self) -> int:
        return len(self.tokens)

    def __bool__(self) -> bool:
        return True
