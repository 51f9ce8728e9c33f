"""The prefix index: a tree of pages, in which a path from the root spells the tokens that its pages hold."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from forerun.graph.backend import PAGE_TOKENS
from forerun.text.tokens import common_length

ROOT = -1


@dataclass
class _Node:
    parent: int
    tokens: tuple[int, ...]  # only a leaf can have less than a page
    children: list[tuple[tuple[int, ...], int]] = field(default_factory=list)  # (tokens, page), sorted


class PrefixIndex:
    def __init__(self) -> None:
        self._root = _Node(ROOT, ())
        self._nodes: dict[int, _Node] = {}  # by page, least recently used first

    def __contains__(self, page: int) -> bool:
        return page in self._nodes

    def length(self, page: int) -> int:
        return len(self._nodes[page].tokens)

    def is_leaf(self, page: int) -> bool:
        return page in self._nodes and not self._nodes[page].children

    def leaves(self) -> Iterator[int]:
        """The pages that can be removed, least recently used first."""
        return (page for page, node in self._nodes.items() if not node.children)

    def match(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """The pages that hold the longest known prefix of `tokens`, and its length."""
        pages, length = [ROOT], 0
        while length == PAGE_TOKENS * (len(pages) - 1):
            shared, page = self.closest(pages[-1], tuple(tokens[length : length + PAGE_TOKENS]))
            if not shared:
                break
            pages.append(page)
            length += shared
        return pages[1:], length

    def closest(self, parent: int, tokens: tuple[int, ...]) -> tuple[int, int]:
        """The most of `tokens` that a child of `parent` starts with, and that child."""
        children = self._node(parent).children
        at = bisect_left(children, (tokens, ROOT))  # in sorted order, the best match is a neighbour
        neighbours = children[max(at - 1, 0) : at + 1]
        return max(((common_length(held, tokens), page) for held, page in neighbours), default=(0, ROOT))

    def add(self, parent: int, tokens: tuple[int, ...], page: int) -> None:
        self._nodes[page] = _Node(parent, tokens)
        insort(self._node(parent).children, (tokens, page))

    def remove(self, leaf: int) -> None:
        node = self._nodes.pop(leaf)
        self._node(node.parent).children.remove((node.tokens, leaf))

    def touch(self, path: Sequence[int]) -> None:
        """Marks pages as just used. A parent goes after its child, so the oldest pages are leaves."""
        for page in reversed(path):
            if page in self._nodes:
                self._nodes[page] = self._nodes.pop(page)

    def _node(self, page: int) -> _Node:
        return self._root if page == ROOT else self._nodes[page]
