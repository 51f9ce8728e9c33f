"""Puts a model together: its file, tokenizer, backend, drafter and engine. `LLM` and the commands are built on this."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from forerun import hub, models
from forerun.backends.cpu import CpuBackend
from forerun.drafting.auto import AutoDrafts
from forerun.drafting.ngram_cache import NgramDrafts
from forerun.drafting.options import DraftOptions
from forerun.drafting.protocols import Drafter, DraftSource, UserDrafts
from forerun.drafting.tiers import Tiers
from forerun.engine.draft_model import DraftModel
from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.engine.runner import Runner
from forerun.errors import ContextOverflowError, InputError, ModelError
from forerun.formats.gguf import GGUFFile
from forerun.graph.backend import PAGE_TOKENS, BackendOptions
from forerun.graph.batch import Limits
from forerun.sampling import Sampler, SamplingOptions
from forerun.text import ChatTemplate, Tokenizer

_log = logging.getLogger(__name__)

ModelName = str | os.PathLike[str]


class Runtime:
    def __init__(self, model: ModelName, options: BackendOptions, drafting: DraftOptions) -> None:
        self.file = GGUFFile(hub.resolve(model))
        architecture = models.load(self.file)
        self.program = architecture.program()
        self.tokenizer = Tokenizer(self.file)
        if len(self.tokenizer) != self.program.vocab_size:
            sizes = f"the vocabulary has {len(self.tokenizer)} tokens, but the weights have {self.program.vocab_size}"
            raise ModelError(f"{self.file.path}: {sizes}")
        if options.n_ctx > architecture.context_length:
            _log.warning("the model was trained on a context of %d, not %d", architecture.context_length, options.n_ctx)

        # Whatever can be wrong with drafting shows before the weights take their time to load.
        self._tiers = self._open_tiers(drafting) if drafting.uses_tiers else None
        drafts = self._draft_source(drafting, options)
        self.backend = CpuBackend(self.program, options)
        pool = self.backend.page_count * PAGE_TOKENS
        if options.n_ctx > pool:
            raise InputError(
                f"a context of {options.n_ctx} tokens does not fit in the KV cache's cap, which holds {pool}"
            )
        self.n_ctx = options.n_ctx or min(architecture.context_length, pool)
        self.limits = Limits(self.program.vocab_size, self.program.embedding_width, self.n_ctx)
        self.engine = Engine(Runner(self.backend, self.limits, options.step_rows), drafts, drafting.longest)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate.of(self.file, self.tokenizer)

    def encode(self, prompt: str | Sequence[int] | Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of a text, of a conversation, or of ids."""
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self.template.encode(prompt)
        if not isinstance(prompt, str):
            return self.limits.token_ids(prompt)  # type: ignore[arg-type]
        if tokens := self.tokenizer.encode(prompt, add_special=True):
            return tokens
        raise InputError("the prompt is empty, and this model has no token to begin a text with")

    def request(
        self,
        prompt: list[int],
        max_tokens: int | None,
        sampling: SamplingOptions,
        *,
        stop: Sequence[str] = (),
        special: bool = False,
    ) -> Request:
        if len(prompt) >= self.n_ctx:
            sizes = f"the prompt has {len(prompt)} tokens, and the context holds {self.n_ctx} with the reply"
            raise ContextOverflowError(sizes)
        length = self.n_ctx if max_tokens is None else min(len(prompt) + max_tokens, self.n_ctx)
        sampler = Sampler(sampling, self.tokenizer.end_of_generation)
        return Request(prompt, length, sampler, self.tokenizer, stop=stop, special=special)

    def close(self) -> None:
        """Saves the dynamic n-gram cache, if it has a file."""
        with self.engine.turns.alone():
            self.engine.sweep()
            if self._tiers:
                self._tiers.save()

    def _open_tiers(self, drafting: DraftOptions) -> Tiers:
        static, dynamic = drafting.static_cache, drafting.dynamic_cache
        fingerprint = self.tokenizer.fingerprint if static or dynamic else b""  # slow to work out, and only for files
        return Tiers(len(self.tokenizer), fingerprint, static=static, dynamic=dynamic)

    def _draft_source(self, drafting: DraftOptions, options: BackendOptions) -> DraftSource | None:
        if isinstance(drafting.method, Drafter):
            return UserDrafts(drafting.method, len(self.tokenizer))
        if drafting.model:
            small = Runtime(drafting.model, replace(options, n_ctx=0), DraftOptions("off"))
            _check_same_vocabulary(small, self.tokenizer)
            return DraftModel(small.engine.runner, len(self.tokenizer))
        if self._tiers:
            return AutoDrafts(self._tiers) if drafting.method == "auto" else NgramDrafts(self._tiers)
        return None


def _check_same_vocabulary(small: Runtime, tokenizer: Tokenizer) -> None:
    """Sizes of one family differ in padding and in a few control tokens, which costs no more than wrong guesses."""
    ours, theirs = tokenizer.tokens, small.tokenizer.tokens
    different = abs(len(ours) - len(theirs)) + sum(a != b for a, b in zip(ours, theirs, strict=False))
    if different > len(ours) // 100:
        raise ModelError(f"{small.file.path}: the draft model has another vocabulary: {different} tokens differ")
