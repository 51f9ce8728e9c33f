"""The turns of `run`: the model writes, the user answers, and so on. Without interaction there is one turn."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from forerun.chat.growing import Conversation
from forerun.chat.splicing import NO_ENCODER
from forerun.cli.keyboard import Keyboard
from forerun.cli.prompts import expand_escapes
from forerun.cli.terminal import Terminal
from forerun.engine.generation import GenerationOptions
from forerun.engine.lane import Lane
from forerun.engine.request import Request, Timings
from forerun.engine.windows import without_edits
from forerun.errors import ContextOverflowError, InputError, naming
from forerun.graph.prompt import Prompt
from forerun.media.attachments import Attachment
from forerun.runtime import Runtime
from forerun.sampling import Sampler, SamplingOptions
from forerun.text import TextStream
from forerun.text.reverse import ReversePrompts

log = logging.getLogger(__name__)

_RESERVED = 4  # tokens of the context that no prompt or input may fill


@dataclass(frozen=True)
class Manner:
    """How turns are taken."""

    conversation: bool  # inputs are asked for with "> "
    interactive: bool  # the user gets control when the model stops
    single_turn: bool
    reverse_prompts: list[str]
    prefix: str
    suffix: str
    prefix_bos: bool
    escape: bool


def attach(runtime: Runtime, names: Sequence[str]) -> list[Attachment]:
    """Reads images now, since a conversation needs them again at every turn."""
    images = []
    for name in names:
        with naming(field := name[:200]):
            if not runtime.vision:
                raise InputError(NO_ENCODER)
            images.append(Attachment(field, runtime.vision.sources.read(name)))
    if runtime.vision:
        runtime.vision.expand(images)
    return images


class Dialogue:
    def __init__(
        self,
        runtime: Runtime,
        sampling: SamplingOptions,
        options: GenerationOptions,
        manner: Manner,
        chat: Conversation | None,
        terminal: Terminal,
    ) -> None:
        self._runtime, self._tokenizer, self._terminal = runtime, runtime.tokenizer, terminal
        self._sampling, self._options, self._manner, self._chat = sampling, options, manner, chat
        self.lanes: list[Lane] = []
        self.images: list[Attachment] = []  # for the next message
        self.timings: list[Timings] = []
        self._interactive = manner.interactive
        self._budget = self._full_budget = options.max_tokens if options.max_tokens >= 0 else sys.maxsize
        self._history: list[int] = []  # the last input: all that the next reply's sampler has seen
        self._queued: list[int] = []  # goes before the next input
        self._interrupted = False

    def begin(self, prompt: Prompt) -> None:
        n_ctx = self._runtime.n_ctx
        if len(prompt) > n_ctx - _RESERVED:
            limit = f"a context of {n_ctx} takes at most {n_ctx - _RESERVED}"
            raise ContextOverflowError(f"the prompt has {len(prompt)} tokens, but {limit}: raise -c")
        self._history = prompt.text()
        self.lanes = self._runtime.lanes(prompt, self._sampling, self._options) if prompt else []

    def echo(self, tokens: Prompt) -> None:
        decoder = TextStream(self._tokenizer, self._options.special)
        self._terminal.write("".join(map(decoder.push, tokens.text())) + decoder.flush(), "prompt")

    def run(self, keyboard: Keyboard | None, *, user_first: bool) -> None:
        """Only an interactive run has a keyboard."""
        if not user_first and not self._reply():
            return
        while keyboard and self._interactive and self._ask(keyboard):
            if self._manner.single_turn and user_first and self._chat:
                self._interactive, self._budget = False, self._full_budget
            if self._budget <= 0 and self._interactive:  # the input has used it up
                self._budget = self._full_budget
            elif not self._reply():
                return

    def _reply(self) -> bool:
        """Lets the model write, and returns whether the run can go on."""
        reverse = ReversePrompts(
            self._manner.reverse_prompts, self._tokenizer, 0 if self._interactive else 2, self._history
        )
        if reverse.matched or not self.lanes or (self._chat and not self._chat.awaits_reply):
            return True
        room = self._runtime.room(self.lanes)
        sampler = Sampler(self._sampling, self._tokenizer, self._history, self._runtime.n_ctx)
        request = Request(
            self.lanes,
            min(self._budget, room),
            sampler,
            self._tokenizer,
            until=reverse.push,
            special=self._options.special,
            lends_lanes=True,
        )
        self.timings.append(request.timings)
        with self._interruptible(request), closing(self._runtime.engine.stream(request)) as pieces:
            for piece in pieces:
                self._terminal.write(piece.text, "drafted" if piece.drafted else "output")

        self._budget -= len(request.output)
        self._interrupted = not request.outcome
        if self._chat:
            self._chat.hear(self._tokenizer.decode(request.output))
        if request.output and request.output[-1] in self._tokenizer.end_of_generation:
            self._terminal.write("\n" if self._interactive else " [end of text]\n")
            self._queued = [
                token for text in self._manner.reverse_prompts[:1] for token in self._tokenizer.encode(text)
            ]
        elif request.outcome and request.result().finish_reason == "length":
            if self._budget > 0:
                log.warning("\nthe context of %d tokens is full: raise -c, or use --context-shift", self._runtime.n_ctx)
                return False
            self._budget = self._full_budget
        return True

    def _ask(self, keyboard: Keyboard) -> bool:
        """Takes one input, and returns whether there was one."""
        manner, tokenizer = self._manner, self._tokenizer
        self._terminal.write("\n> " if manner.conversation else manner.prefix)
        if (said := keyboard.read()) is None:
            self._terminal.write("EOF by user\n")
            return False
        if self._chat and self._runtime.vision and said.startswith("/image "):
            try:
                self.images += attach(self._runtime, [said.removeprefix("/image ").strip().strip("'\"")])
            except InputError as error:  # a slip must not cost the conversation
                log.warning("%s", error)
            return self._ask(keyboard)
        tokens, self._queued = self._queued, []
        if manner.prefix_bos and tokenizer.bos is not None:
            tokens.append(tokenizer.bos)
        if said:
            self._terminal.write("" if manner.conversation else manner.suffix)
            said = expand_escapes(said) if manner.escape else said
            if self._chat:
                self._add_message(self._chat, said, tokens)
                return True
            typed = tokenizer.encode(said, parse_special=False)
            tokens += tokenizer.encode(manner.prefix) + typed + tokenizer.encode(manner.suffix)
            self._budget -= len(typed)
        self._add(Prompt(tokens))
        return True

    def _add_message(self, chat: Conversation, said: str, before: list[int]) -> None:
        turn, self.images = chat.say(said, self.images), []
        self._budget -= len(turn.added.text())
        closer = self._tokenizer.eos if self._tokenizer.eot is None else self._tokenizer.eot
        if not self.lanes:
            self._add(turn.whole or turn.added)
        elif turn.whole and not self.lanes[0].moved:
            # The engine reuses what is still the same, so work starts at the first token that has changed.
            self.lanes[0].tokens = turn.whole[: len(turn.whole) - len(turn.added)]
            self._add(turn.added)
        else:
            self._add(before + ([closer] if self._interrupted and closer is not None else []) + turn.added)

    def _add(self, tokens: Prompt) -> None:
        if len(tokens) > (most := self._runtime.n_ctx - _RESERVED):
            log.warning("the input is too long for the context: its last %d tokens are left out", len(tokens) - most)
            tokens = tokens[: tokens.boundary(most)]
        if not self.lanes:
            self.begin(tokens)
            return
        self._history = tokens.text()
        for lane in self.lanes:
            if tokens.chunks and lane.window:
                if lane.moved:
                    raise InputError("an image cannot be added once a shift or self-extend has moved the text")
                lane.window = without_edits(lane.window)
            lane.tokens += tokens

    @contextmanager
    def _interruptible(self, request: Request) -> Iterator[None]:
        """In an interactive run, Ctrl+C ends the reply after the current step."""
        if not self._interactive or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, lambda *_: setattr(request, "cancelled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)
