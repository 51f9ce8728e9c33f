"""Puts a model together: its file, tokenizer, backend, drafter and engine. `LLM` and the commands are built on this."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun import hub, models
from forerun.backends.choice import choose_device, open_backend
from forerun.backends.resources import free_memory
from forerun.chat.families import template_source
from forerun.chat.splicing import splice
from forerun.chat.template import ChatTemplate
from forerun.drafting.options import DraftOptions
from forerun.engine.context import Context
from forerun.engine.drafters import Drafters
from forerun.engine.engine import Engine
from forerun.engine.generation import GenerationOptions
from forerun.engine.lane import Lane
from forerun.engine.request import Request
from forerun.engine.saved import Identity
from forerun.engine.windows import Shift, without_edits
from forerun.errors import ContextOverflowError, InputError, ModelError
from forerun.formats.gguf import GGUFFile
from forerun.graph.backend import PAGE_TOKENS, BackendOptions
from forerun.graph.batch import Limits
from forerun.graph.prompt import Prompt
from forerun.graph.state import LOGGED_ROWS
from forerun.media.attachments import Attachment, with_markers
from forerun.media.options import MediaOptions
from forerun.media.source import SourceEncoder
from forerun.models.adjustments import Adjustments
from forerun.runner import Runner
from forerun.sampling import Sampler, SamplingOptions
from forerun.text import Tokenizer

if TYPE_CHECKING:
    from forerun.media.vision import Vision

_log = logging.getLogger(__name__)

_DRAFT_POOL_PART = 4  # a draft model's KV pool takes a quarter of the cap

ModelName = str | os.PathLike[str]


class Runtime:
    def __init__(
        self,
        model: ModelName,
        options: BackendOptions,
        drafting: DraftOptions,
        adjustments: Adjustments | None = None,
        chat_template: str | None = None,
        media: MediaOptions | None = None,
    ) -> None:
        self._chat_template = None if chat_template is None else template_source(chat_template)
        if self._chat_template:
            from forerun.chat.sandbox import SandboxedTemplate

            SandboxedTemplate(self._chat_template)  # a mistake in it shows before the model loads
        device = choose_device(options)
        self.file = GGUFFile(hub.resolve(model))
        architecture = models.load(self.file, adjustments, options.n_ctx)
        self.program, self.trained_context = architecture.program(), architecture.context_length
        self.tokenizer = Tokenizer(self.file)
        if len(self.tokenizer) != self.program.vocab_size:
            sizes = f"the vocabulary has {len(self.tokenizer)} tokens, but the weights have {self.program.vocab_size}"
            raise ModelError(f"{self.file.path}: {sizes}")
        positions = self.program.most_positions or sys.maxsize
        if options.n_ctx > positions:
            raise InputError(f"the model has learned {positions} positions, too few for a context of {options.n_ctx}")
        self.trained_context *= 2 if self.program.source else 1  # the encoder's text, and then the decoder's
        if options.n_ctx > self.trained_context:
            _log.warning("the model was trained on a context of %d, not %d", self.trained_context, options.n_ctx)
        self.vision = self._open_vision(model, options, media or MediaOptions())

        # Whatever can be wrong with drafting shows before the weights take their time to load.
        small = self._open_draft_model(drafting.model, options) if drafting.model else None
        self._drafters = Drafters(drafting, self.tokenizer, small)
        if drafting.model and options.cache_bytes:
            options = replace(options, cache_bytes=options.cache_bytes - options.cache_bytes // _DRAFT_POOL_PART)
        n_ctx = options.n_ctx or min(self.trained_context, positions)
        at_once = n_ctx if self.program.encodes else self.vision.rows_at_once if self.vision else 1
        self.backend = open_backend(self.program, replace(options, step_rows=max(options.step_rows, at_once)), device)
        pool = self.backend.page_count * PAGE_TOKENS
        if options.n_ctx > pool:
            raise InputError(
                f"a context of {options.n_ctx} tokens does not fit in the KV cache's cap, which holds {pool}"
            )
        self.n_ctx = min(n_ctx, pool)
        if self.vision:
            self.vision.n_ctx = self.n_ctx
        self._source = self.program.source and SourceEncoder(self.program.source, options, self.n_ctx)
        self.limits = Limits(self.program.vocab_size, self.program.embedding_width, self.n_ctx)
        longest = min(drafting.longest, LOGGED_ROWS) if self.program.recurrent else drafting.longest
        runner = Runner(self.backend, self.limits, options.step_rows, options.spare_pages)
        self.engine = Engine(runner, self._drafters.source_for, longest)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate.of(self.file, self.tokenizer, self._chat_template, self.vision, bare=bool(self._source))

    @cached_property
    def identity(self) -> Identity:
        return Identity.of(self.file, self.program, self.backend)

    def context(self) -> Context:
        if self.program.encodes or self._source:
            raise InputError("the low-level interface, logits and prompt caches are only for decoder models")
        return Context(self.engine, lambda: self.identity)

    def encode(self, prompt: str | Sequence[int] | Sequence[Mapping[str, Any]]) -> Prompt:
        """The ids of a text, of a conversation, or of ids."""
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self.template.encode(prompt)
        if not isinstance(prompt, str):
            return self.limits.prompt(prompt)  # type: ignore[arg-type]
        if tokens := self.tokenizer.encode(prompt, add_special=True):
            return Prompt(tokens)
        raise InputError("the prompt is empty, and this model has no token to begin a text with")

    def encode_with_images(self, text: str, images: Sequence[Attachment]) -> Prompt:
        """The images go where the text has the media marker, or else before it."""
        tokenizer = self.tokenizer
        tokens = splice(tokenizer, tokenizer.split_control(with_markers(text, len(images))), images, self.vision)
        return Prompt([tokenizer.bos]) + tokens if tokenizer.add_bos and tokenizer.bos is not None else tokens

    def request(self, prompt: Prompt, sampling: SamplingOptions, options: GenerationOptions) -> Request:
        lanes = self.lanes(prompt, sampling, options)
        budget = min(self.room(lanes), options.max_tokens) if options.max_tokens >= 0 else self.room(lanes)
        sampler = Sampler(sampling, self.tokenizer, lanes[0].tokens.text(), self.n_ctx, options.choice)
        if options.scoring and options.scoring.prompt and lanes[0].tokens.chunks:
            raise InputError("a prompt cannot be scored with images, or by an encoder-decoder model")
        if not options.cache_prompt or (options.scoring and options.scoring.prompt):
            lanes[0].reusable = 0
        return Request(
            lanes, budget, sampler, self.tokenizer, stop=options.stops, special=options.special, scoring=options.scoring
        )

    def lanes(self, prompt: Prompt, sampling: SamplingOptions, options: GenerationOptions) -> list[Lane]:
        """The prompt's lane, and the negative prompt's if there is guidance."""
        if self.program.encodes:
            raise InputError("this model writes no text: it gives embeddings, or ranks documents")
        prompts, negative = [prompt], options.cfg_negative_prompt
        if sampling.cfg_scale != 1:
            start = Prompt([self.tokenizer.bos]) if self.tokenizer.bos is not None else prompt[-1:]
            empty = negative is None or (isinstance(negative, Sized) and not len(negative))
            prompts.append(start if empty else self.encode(negative))  # type: ignore[arg-type]
        elif negative is not None:
            _log.warning("the negative prompt has no effect at a guidance scale of 1")
        if self._source:
            prompts = list(map(self._source.opening, prompts))
        windows = [options.window(self.program, self.n_ctx, len(one), self.tokenizer.add_bos) for one in prompts]
        if any(one.chunks for one in prompts):
            windows = [without_edits(window) for window in windows]
        if any(one[-1] < 0 for one in prompts):
            raise InputError("the prompt must not end with an image")
        lanes = [
            Lane(one, window, self.tokenizer.end_of_generation, options.scope)
            for one, window in zip(prompts, windows, strict=True)
        ]
        if self.room(lanes) <= 0:
            longest = max(map(len, prompts))
            raise ContextOverflowError(
                f"the prompt has {longest} tokens, and the context holds {self.n_ctx} with the reply"
            )
        return lanes

    def room(self, lanes: list[Lane]) -> int:
        """How many more tokens the context takes."""
        return min(sys.maxsize if isinstance(lane.window, Shift) else self.n_ctx - len(lane.tokens) for lane in lanes)

    def close(self) -> None:
        """Saves the dynamic n-gram cache, if it has a file."""
        if not self.engine.lock.entered:  # a signal handler may bring us here in the middle of a step
            with self.engine.lock.alone():
                self.engine.sweep()
        self._drafters.save()

    def _open_vision(self, model: ModelName, options: BackendOptions, media: MediaOptions) -> "Vision | None":
        path = hub.projector_of(model, self.file.path) if media.projector is True else media.projector
        if not isinstance(path, Path):
            if media.least_tokens or media.most_tokens:
                _log.warning("the tokens of an image have no effect without a projector")
            return None
        from forerun.media.vision import Vision

        vision = Vision(GGUFFile(path), options, media)
        vision.check_fit(self.program, self.tokenizer)
        return vision

    def _open_draft_model(self, model: ModelName, options: BackendOptions) -> Runner:
        pool = (options.cache_bytes or free_memory() // 2) // _DRAFT_POOL_PART
        options = replace(options, n_ctx=0, cache_bytes=pool, device="none")
        small = Runtime(model, options, DraftOptions("off"), media=MediaOptions(False))
        if small.program.encodes or small.program.source:
            raise ModelError(f"{small.file.path}: a draft model must be a decoder")
        # Sizes of one family differ in padding and in a few control tokens, which costs no more than wrong guesses.
        ours, theirs = self.tokenizer.tokens, small.tokenizer.tokens
        different = abs(len(ours) - len(theirs)) + sum(a != b for a, b in zip(ours, theirs, strict=False))
        if different > len(ours) // 100:
            raise ModelError(f"{small.file.path}: the draft model has another vocabulary: {different} tokens differ")
        return small.engine.runner
