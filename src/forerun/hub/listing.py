"""Choosing among the ready GGUF files of a repository or a folder, by their names."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from forerun.errors import ModelError

_PREFERRED = ("Q4_K_M", "Q8_0")
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANT_LIKE = re.compile(r"(?<![A-Z0-9])(?:[IT]?Q\d|B?FP?(?:16|32)|MXFP4)[A-Z0-9_]{0,16}(?![A-Z0-9_])")


class GGUFListing:
    """The models among some file names. A split model counts once."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = {name for name in files if name.lower().endswith(".gguf")}
        self._models: dict[str, list[str]] = {}  # the name without shard numbers -> the files
        for name in sorted(self._files):
            if _is_companion(name):
                continue
            if shard := _SHARD.fullmatch(name):  # where a model is offered both split and whole, the whole one wins
                stem, count, suffix = shard.groups()
                if stem + suffix not in self._models:
                    shards = [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, max(int(count), 1) + 1)]
                    self._models[stem + suffix] = shards
            else:
                self._models[name] = [name]

    def __len__(self) -> int:
        return len(self._models)

    def offers(self, quant: str) -> bool:
        return bool(self._matching(quant))

    def preferred(self) -> str | None:
        """The quantisation to take when none is named, if one of the usual ones is here."""
        return next(filter(self.offers, _PREFERRED), None)

    def choose(self, quant: str | None) -> tuple[str, list[str]]:
        """Returns the quantisation, and its files with the first shard first."""
        quant = quant or self.preferred() or (_label(*self._models) if len(self) == 1 else None)
        if quant is None or not (matches := self._matching(quant)):
            problem = f"there is no {quant} file" if quant else "name a quantisation after a colon"
            raise ModelError(f"{problem}; the choices are {', '.join(sorted(set(map(_label, self._models))))}")
        # "model-Q4_K_M" is what Q4_K_M means beside "model-UD-Q4_K_M", but "7B" and "13B" are a real choice.
        plainest = min(matches, key=len)
        if not all(_words(plainest) < _words(other) for other in matches if other != plainest):
            stems = ", ".join(PurePosixPath(name).stem for name in matches)
            raise ModelError(f"several files match {quant}; put more of the name after the colon: {stems}")
        if missing := [name for name in self._models[plainest] if name not in self._files]:
            raise ModelError(f"the shard {missing[0]} is missing")
        return quant, self._models[plainest]

    def _matching(self, quant: str) -> list[str]:
        # An underscore may come before it but not after, so that Q4_K does not match Q4_K_M.
        pattern = re.compile(rf"(?<![A-Z0-9]){re.escape(quant)}(?![A-Z0-9_])")
        return [name for name in self._models if pattern.search(name.upper())]


def is_projector(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def choose_projector(files: Iterable[str]) -> str | None:
    """Q8_0 is the fastest, and then the smallest."""
    order = "Q8_0", "F16", "BF16", "F32"
    ranked = [
        (order.index(_label(name)) if _label(name) in order else len(order), name)
        for name in files
        if is_projector(name)
    ]
    return min(ranked)[1] if ranked else None


def _is_companion(name: str) -> bool:
    """Whether this is a vision projector or an importance matrix. A model made with one names its quantisation too."""
    return is_projector(name) or ("imatrix" in name.lower() and _label(name) == "GGUF")


def _words(name: str) -> set[str]:
    return set(re.split(r"[-./]", name.upper()))


def _label(name: str) -> str:
    """What selects this file after a colon: the quantisation in its name, or failing that its extension."""
    found: list[str] = _QUANT_LIKE.findall(name.upper())
    return found[-1] if found else "GGUF"
