"""Puts a model together: its file, tokenizer, backend, drafter and engine."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from forerun import hub, models
from forerun.backends.choice import choose_device, open_backend
from forerun.backends.footprint import dry_layout
from forerun.cache.identity import Identity
from forerun.drafting.options import DraftOptions
from forerun.engine.context import Context, all_logits
from forerun.engine.drafters import Drafters
from forerun.engine.engine import Engine
from forerun.errors import InputError, ModelError
from forerun.formats.dialects import standardize
from forerun.graph.backend import BackendOptions
from forerun.graph.batch import Limits
from forerun.graph.ops import Floats
from forerun.graph.program import HIDDEN
from forerun.graph.state import LOGGED_ROWS
from forerun.media.options import MediaOptions
from forerun.media.source import SourceEncoder
from forerun.models.adjustments import Adjustments
from forerun.models.side_files import SideFile, side_file
from forerun.runner import Runner
from forerun.sampling.defaults import as_keys
from forerun.text import Tokenizer

if TYPE_CHECKING:
    from forerun.media.vision import Vision

_log = logging.getLogger(__name__)

_DRAFT_SHARE = 0.25  # a draft model's KV pool takes a quarter of the cap
_LONGEST_STEP = 65536  # the native executor's limit, in tokens

ModelName = str | os.PathLike[str]


class TracedModel:
    """All that follows from a model's header: what is wrong with one shows here, before any weight is loaded."""

    def __init__(self, found: hub.Located, adjustments: Adjustments | None = None, n_ctx: int = 0) -> None:
        self.file, self._projector = found.open(), found.projector
        # The loader has more to say about a projector or a vocabulary.
        if (side := side_file(self.file)) not in (None, SideFile.PROJECTOR, SideFile.VOCABULARY):
            raise ModelError(f"{self.file.path} is {side}, not a model")
        standardize(self.file)
        self.file.metadata |= as_keys(found.sampling)
        self.architecture = models.load(self.file, adjustments, n_ctx)
        self.program = self.architecture.program()
        self.tokenizer = Tokenizer(self.file)
        if len(self.tokenizer) != self.program.vocab_size:
            sizes = f"the vocabulary has {len(self.tokenizer)} tokens, but the weights have {self.program.vocab_size}"
            raise ModelError(f"{self.file.path}: {sizes}")
        positions = self.program.most_positions or sys.maxsize
        if n_ctx > positions:
            raise InputError(f"the model has learned {positions} positions, too few for a context of {n_ctx}")
        # An encoder-decoder model's context holds the encoder's text, and then the decoder's.
        texts = 2 if self.program.source else 1
        self.trained_context = texts * self.architecture.context_length
        longest = _LONGEST_STEP if self.program.encodes else sys.maxsize  # such a model reads its input in one step
        self.n_ctx = n_ctx or min(texts * self.architecture.default_context, positions, longest)

    def vision(self, options: BackendOptions, media: MediaOptions) -> "Vision | None":
        """A projector that the user has named must work. One that only came with the model may fail."""
        if isinstance(media.projector, Path):
            return self._vision(hub.Located(media.projector), options, media)
        if media.projector and self._projector:
            try:
                return self._vision(self._projector, options, media)
            except ModelError as error:
                _log.warning("the model will take only text: %s", error)
        elif media.least_tokens or media.most_tokens:
            _log.warning("the tokens of an image have no effect without a projector")
        return None

    def _vision(self, projector: hub.Located, options: BackendOptions, media: MediaOptions) -> "Vision":
        from forerun.media.vision import Vision

        standardize(file := projector.open())
        vision = Vision(file, options, media)
        vision.check_fit(self.program, self.tokenizer)
        return vision


def check_headers(found: hub.Located, adjustments: Adjustments | None = None, n_ctx: int = 0) -> hub.Located:
    """A `hub.Check` that is the real load, but for the weights."""
    traced, options = TracedModel(found, adjustments, n_ctx), BackendOptions()
    dry_layout(traced.program, options)
    return found if traced.vision(options, MediaOptions()) else replace(found, projector=None)


class Runtime:
    def __init__(
        self,
        model: ModelName,
        options: BackendOptions,
        drafting: DraftOptions,
        adjustments: Adjustments | None = None,
        media: MediaOptions | None = None,
    ) -> None:
        device = choose_device(options)
        found = hub.locate(model, partial(check_headers, adjustments=adjustments, n_ctx=options.n_ctx))
        traced = TracedModel(found, adjustments, options.n_ctx)
        self.file, self.program, self.tokenizer = traced.file, traced.program, traced.tokenizer
        self.trained_context, n_ctx = traced.trained_context, traced.n_ctx
        if options.n_ctx > self.trained_context:
            _log.warning("the model was trained on a context of %d, not %d", self.trained_context, options.n_ctx)
        self.vision = traced.vision(options, media or MediaOptions())

        # Whatever can be wrong with drafting shows before the weights take their time to load.
        small = self._open_draft_model(drafting.model, options) if drafting.model else None
        self._drafters = Drafters(drafting, self.tokenizer, small)
        if drafting.model:
            options = replace(options, cache_share=1 - _DRAFT_SHARE)
        at_once = n_ctx if self.program.encodes else self.vision.rows_at_once if self.vision else 1
        self.backend = open_backend(self.program, replace(options, step_rows=max(options.step_rows, at_once)), device)
        pool = self.backend.layout.tokens
        if options.n_ctx > pool:
            raise InputError(
                f"a context of {options.n_ctx} tokens does not fit in the KV cache's cap, which holds {pool}"
            )
        self.n_ctx = min(n_ctx, pool)
        if self.vision:
            self.vision.n_ctx = self.n_ctx
        self.source = self.program.source and SourceEncoder(self.program.source, options, self.n_ctx)
        self.limits = Limits(self.program.vocab_size, self.program.embedding_width, self.n_ctx)
        longest = min(drafting.longest, LOGGED_ROWS) if self.program.recurrent else drafting.longest
        runner = Runner(self.backend, self.limits, options.step_rows, options.spare_pages)
        self.engine = Engine(runner, self._drafters.source_for, longest)

    @property
    def embedding_size(self) -> int:
        return self.program.output_width(HIDDEN)

    @cached_property
    def identity(self) -> Identity:
        return Identity.of(self.file, self.program, self.backend)

    def context(self) -> Context:
        return Context(self._decoder_engine(), lambda: self.identity)

    def logits(self, ids: Sequence[int]) -> Floats:
        ids = self.limits.token_ids(ids)
        return all_logits(self._decoder_engine(), ids)

    def close(self) -> None:
        """Saves the dynamic n-gram cache, if it has a file."""
        # A signal handler may bring us here in the middle of a step, and so may the end of a forked process.
        if not (self.engine.lock.entered or self.engine.lock.interrupted):
            with self.engine.lock.alone():
                self.engine.sweep()
        self._drafters.save()

    def _decoder_engine(self) -> Engine:
        if self.program.encodes or self.source:
            raise InputError("the low-level interface, logits and prompt caches are only for decoder models")
        return self.engine

    def _open_draft_model(self, model: ModelName, options: BackendOptions) -> Runner:
        options = replace(options, n_ctx=0, cache_share=_DRAFT_SHARE, device="none")
        small = Runtime(model, options, DraftOptions("off"), media=MediaOptions(False))
        if small.program.encodes or small.program.source:
            raise ModelError(f"{small.file.path}: a draft model must be a decoder")
        # Sizes of one family differ in padding and in a few control tokens, which costs no more than wrong guesses.
        ours, theirs = self.tokenizer.tokens, small.tokenizer.tokens
        different = abs(len(ours) - len(theirs)) + sum(a != b for a, b in zip(ours, theirs, strict=False))
        if different > len(ours) // 100:
            raise ModelError(f"{small.file.path}: the draft model has another vocabulary: {different} tokens differ")
        return small.engine.runner
