"""Which drafter to use."""

import os
from dataclasses import dataclass
from pathlib import Path

from forerun.drafting.protocols import Drafter
from forerun.errors import InputError


@dataclass(frozen=True)
class DraftOptions:
    method: str | Drafter = "auto"
    longest: int = 16
    model: str | os.PathLike[str] | None = None
    static_cache: Path | None = None
    dynamic_cache: Path | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.method, Drafter) and self.method not in ("auto", "off", "ngram-cache"):
            raise InputError(f"draft must be 'auto', 'off', 'ngram-cache' or a Drafter, not {self.method!r:.60}")
        if self.model and self.method != "auto":
            raise InputError("a draft model cannot be combined with another drafting method, or with drafting off")
        if (self.static_cache or self.dynamic_cache) and not self.uses_tiers:
            raise InputError("lookup caches are used only by 'auto' and 'ngram-cache' drafting, without a draft model")

    @property
    def uses_tiers(self) -> bool:
        return self.method in ("auto", "ngram-cache") and not self.model
