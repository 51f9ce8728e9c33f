"""The prefix index: a tree of pages, in which a path from a scope's root spells the tokens that its pages hold."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forerun.cache.scope import Scope
from forerun.graph.layout import PAGE_TOKENS
from forerun.graph.prompt import Prompt
from forerun.text.tokens import common_length

Parent = int | Scope  # a page, or the root of a scope
_NO_PAGE = -1


@dataclass
class _Node:
    parent: Parent
    tokens: tuple[int, ...]  # only a leaf can have less than a page


class PrefixIndex:
    def __init__(self) -> None:
        self._children: dict[Parent, list[tuple[tuple[int, ...], int]]] = {}  # (tokens, page), sorted; never empty
        self._nodes: dict[int, _Node] = {}  # by page, least recently used first

    def __contains__(self, page: int) -> bool:
        return page in self._nodes

    def __iter__(self) -> Iterator[int]:
        return iter(self._nodes)

    def length(self, page: int) -> int:
        return len(self._nodes[page].tokens)

    def is_leaf(self, page: int) -> bool:
        return page in self._nodes and page not in self._children

    def leaves(self) -> Iterator[int]:
        """The pages that can be removed, least recently used first."""
        return (page for page in self._nodes if page not in self._children)

    def match(self, prompt: Prompt, scope: Scope) -> tuple[list[int], int]:
        """The pages that hold the longest known prefix of `prompt`, and its length, which ends within no chunk."""
        tokens, pages, length = prompt.ids, list[int](), 0
        while length == PAGE_TOKENS * len(pages):
            shared, page = self.closest(pages[-1] if pages else scope, tuple(tokens[length : length + PAGE_TOKENS]))
            if not shared:
                break
            pages.append(page)
            length += shared
        return pages, prompt.boundary(length)

    def forks(self, path: Sequence[int]) -> Iterator[int]:
        """The length at the end of each page within which another text parts from the path."""
        return ((at + 2) * PAGE_TOKENS for at, page in enumerate(path) if len(self._children.get(page, ())) > 1)

    def closest(self, parent: Parent, tokens: tuple[int, ...]) -> tuple[int, int]:
        """The most of `tokens` that a child of `parent` starts with, and that child."""
        children = self._children.get(parent, [])
        at = bisect_left(children, (tokens, _NO_PAGE))  # in sorted order, the best match is a neighbour
        neighbours = children[max(at - 1, 0) : at + 1]
        return max(((common_length(held, tokens), page) for held, page in neighbours), default=(0, _NO_PAGE))

    def add(self, parent: Parent, tokens: tuple[int, ...], page: int) -> None:
        self._nodes[page] = _Node(parent, tokens)
        insort(self._children.setdefault(parent, []), (tokens, page))

    def remove(self, leaf: int) -> Parent:
        node = self._nodes.pop(leaf)
        self._children[node.parent].remove((node.tokens, leaf))
        if not self._children[node.parent]:
            del self._children[node.parent]
        return node.parent

    def touch(self, path: Sequence[int]) -> None:
        """Marks pages as just used. A parent goes after its child, so the oldest pages are leaves."""
        for page in reversed(path):
            if page in self._nodes:
                self._nodes[page] = self._nodes.pop(page)
