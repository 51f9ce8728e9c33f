"""Runs the requests of `run`, and shows what comes of them."""

import json
import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from forerun.api.choice import Choice
from forerun.api.events import Finished, ReasoningDelta, TextDelta
from forerun.api.generation import Generation
from forerun.api.model import Model
from forerun.cli.prompt_cache import PromptCache
from forerun.cli.terminal import Terminal
from forerun.engine.lane import Lane
from forerun.engine.request import Timings
from forerun.graph.prompt import Prompt
from forerun.text import TextStream

log = logging.getLogger(__name__)


class Writer:
    def __init__(
        self, model: Model, terminal: Terminal, cache: PromptCache | None, *, display: bool, verbose: bool
    ) -> None:
        self.model, self.terminal, self.cache = model, terminal, cache
        self.display, self._verbose = display, verbose
        self.timings: list[Timings] = []
        self._last: Lane | None = None

    def begin(self, prompt: Prompt, lane: Lane, *, special: bool) -> None:
        """Does what the options ask for the first prompt."""
        tokenizer, self._last = self.model.tokenizer, lane
        for token in prompt.text() if self._verbose else ():
            log.info("%6d -> %r", token, tokenizer.piece(token, special=True).decode(errors="replace"))
        if self.cache:  # past its first group, self-extend has cells that no file holds
            self.timings.append(self.cache.prepare(prompt[: lane.room]))
        if self.display:
            decoder = TextStream(tokenizer, special)
            self.terminal.write("".join(map(decoder.push, prompt.text())) + decoder.flush(), "prompt")
            self.terminal.write("\n" if self.model.runtime.source else "")

    def write(self, generation: Generation, *, interruptible: bool) -> Choice:
        """With `interruptible`, Ctrl+C ends the reply after the present step, and the choice has no completion."""
        (choice,), terminal = generation.choices, self.terminal
        self.timings.append(choice.request.timings)
        self._last = choice.request.lanes[0]
        with generation, _on_ctrl_c(generation, interruptible):
            for event in generation:
                if isinstance(event, ReasoningDelta):
                    terminal.write_aside(event.text)
                    continue
                terminal.end_aside()
                if isinstance(event, TextDelta):
                    terminal.write(event.text, "drafted" if event.drafted else "output")
                elif isinstance(event, Finished) and event.completion.finish_reason == "tool_calls":
                    for call in event.completion.tool_calls:
                        terminal.end_line()
                        terminal.write(f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments_json}}}')
        terminal.end_aside()
        return choice

    def save_output(self) -> None:
        if self.cache and self._last:
            self.cache.save_output(self._last)


@contextmanager
def _on_ctrl_c(generation: Generation, wanted: bool) -> Iterator[None]:
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: generation.cancel())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
