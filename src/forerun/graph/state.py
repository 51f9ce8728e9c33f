"""Where a sequence's recurrent layers stand."""

from dataclasses import dataclass

LOGGED_ROWS = 16


@dataclass(eq=False)
class State:
    """A slot of the backend's, which has taken in `firm` tokens for good and has a log of those up to `end`.

    A recurrent state cannot be cut back. So the last LOGGED_ROWS rows of a span are only logged, and the next span,
    which may start anywhere from `firm` to `end`, first applies those that come before it.
    """

    slot: int
    firm: int = 0
    end: int = 0

    def reaches(self, length: int) -> bool:
        return self.firm <= length <= self.end

    def advance(self, start: int, end: int) -> int:
        """Notes a span, and returns how many logged rows it has to apply."""
        replayed = start - self.firm
        self.firm, self.end = max(start, end - LOGGED_ROWS), end
        return replayed
