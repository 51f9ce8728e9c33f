"""The earlier places where a text ended as it does now."""

from collections import defaultdict

_MOST_PLACES = 24  # of a token's latest, where a new match may begin; this bounds the work for each token

# Maps the index of the token that followed an earlier place to how many tokens match there. Never changed once made,
# so a draft can be followed and dropped for free.
Matches = dict[int, int]


class MatchIndex:
    """A request's prompt and output, with the places of each token and of each pair."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.matches: Matches = {}
        self._after: defaultdict[int | tuple[int, int], list[int]] = defaultdict(list)

    def extend(self, tokens: list[int]) -> None:
        for index, token in enumerate(tokens):
            previous = self.tokens[-1] if self.tokens else -1
            # Only the end of a prompt can be part of a match, and longer matches than this are no more certain.
            self.matches = self.advance(self.matches, previous, token) if len(tokens) - index <= 64 else {}
            self.tokens.append(token)
            self._after[token].append(len(self.tokens))
            self._after[previous, token].append(len(self.tokens))

    def advance(self, matches: Matches, previous: int, token: int) -> Matches:
        """The matches once `token` has followed `previous`."""
        tokens, size = self.tokens, len(self.tokens)
        new = dict.fromkeys(self._after.get(token, ())[-_MOST_PLACES:], 1)
        new |= dict.fromkeys(self._after.get((previous, token), ())[-_MOST_PLACES:], 2)
        grown = [(at + 1, length + 1) for at, length in matches.items() if at < size and tokens[at] == token]
        new.update(sorted(grown, key=lambda match: match[1])[-_MOST_PLACES:])
        return new
