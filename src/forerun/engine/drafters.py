"""Opens the drafter that the options name, and gives each owner a source of its own."""

from collections.abc import Callable
from functools import cache

from forerun.cache.scope import Scope
from forerun.drafting.auto import AutoDrafts
from forerun.drafting.ngram_cache import NgramDrafts
from forerun.drafting.options import DraftOptions
from forerun.drafting.protocols import Drafter, DraftSource, UserDrafts
from forerun.drafting.tiers import Tiers
from forerun.engine.draft_model import DraftModel
from forerun.runner import Runner
from forerun.text import Tokenizer


class Drafters:
    def __init__(self, options: DraftOptions, tokenizer: Tokenizer, model: Runner | None) -> None:
        """`model` runs the draft model, if the options name one."""
        self.source_for: Callable[[int], DraftSource] | None = None
        self._first: Tiers | None = None  # the first owner's, which alone have the dynamic cache's file
        size, method, static = len(tokenizer), options.method, options.static_cache
        if isinstance(method, Drafter):
            self.source_for = lambda _: UserDrafts(method, size)
        elif model:
            self.source_for = cache(lambda owner: DraftModel(model, size, Scope(owner)))
        elif options.uses_tiers:
            fingerprint = tokenizer.fingerprint if static or options.dynamic_cache else b""  # slow to work out
            first = self._first = Tiers(size, fingerprint, static=static, dynamic=options.dynamic_cache)
            source = AutoDrafts if method == "auto" else NgramDrafts
            self.source_for = cache(lambda owner: source(Tiers(size, fingerprint, static=static) if owner else first))

    def save(self) -> None:
        """Writes the dynamic n-gram cache, if it has a file."""
        if self._first:
            self._first.save()
