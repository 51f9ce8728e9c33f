"""Where a prompt leaves checkpoints, for layers that cannot go on from just any prefix: recurrent and windowed ones."""

from collections.abc import Container

from forerun.graph.layout import PAGE_TOKENS, WINDOW_MARGIN
from forerun.graph.prompt import Prompt
from forerun.graph.state import LOGGED_ROWS

_STATE_EVERY = 2048  # tokens of a prompt


def likely_forks(prompt: Prompt, message_ends: Container[int]) -> set[int]:
    """Where a later prompt is likely to part from this one: after the first message, before the last, at the end."""
    messages = [at + 1 for at, token in enumerate(prompt) if token in message_ends]
    return {prompt.boundary(length) for length in (*messages[:1], *messages[-2:-1], len(prompt))}


def resume_points(forks: set[int]) -> dict[int, int]:
    """How many tokens before each fork a window should cover too.

    The first message and the prompt often end with a question, after a text that the next prompt shares. Elsewhere
    a page will do, since a hit may have to fall back to the start of its page.
    """
    return {fork: WINDOW_MARGIN if fork in (min(forks), max(forks)) else PAGE_TOKENS for fork in forks}


def state_checkpoints(prompt: Prompt, forks: set[int], done: int) -> list[int]:
    """The lengths after `done` at which a step should end so that its recurrent state can be kept, descending.

    A checkpoint also serves for the few tokens before it, so one that close to the next is not worth a step.
    """
    lengths = [len(prompt)]
    for length in sorted(map(prompt.boundary, {*forks, *range(0, len(prompt), _STATE_EVERY)}), reverse=True):
        if done + LOGGED_ROWS < length < lengths[-1] - LOGGED_ROWS:
            lengths.append(length)
    return lengths
