"""llama-server's slots. Here all requests share one pool, so a slot only remembers the text that it last ran."""

import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from forerun.cache.scope import EVERYONE, Scope
from forerun.engine.request import Request
from forerun.engine.saved import read_state, write_state
from forerun.errors import ModelError
from forerun.graph.prompt import Prompt
from forerun.runtime import Runtime
from forerun.server.errors import ApiError

# Nothing that any system reads as a path, a drive or a device.
_FILE_NAME = re.compile(
    r'(?!(?i:con|prn|aux|nul|com\d|lpt\d)(\.|\Z))[^\x00-\x1f\x7f/\\:*?"<>|. ][^\x00-\x1f\x7f/\\:*?"<>|]*(?<![. ])'
)
_LONGEST_NAME = 200  # bytes; a temporary name beside it must fit in 255


@dataclass(eq=False)
class Slot:
    """It changes only in a turn of the engine."""

    id: int
    request: Request | None = None  # that it is running
    tokens: Prompt = field(default_factory=Prompt)
    scope: Scope = EVERYONE
    used: float = 0.0

    def begin(self, request: Request) -> None:
        self.request, self.tokens, self.scope = request, request.tokens, request.lanes[0].scope

    def end(self) -> None:
        self.request, self.used = None, time.monotonic()

    def save(self, runtime: Runtime, path: Path) -> int:
        """Returns how many tokens it saved: those that the pool still holds."""
        runner = runtime.engine.runner
        sequence = runner.cache.start(self.tokens, self.scope)
        try:
            write_state(path, runner, runtime.identity, sequence)
            return len(sequence)
        finally:
            runner.cache.release(sequence)

    def restore(self, runtime: Runtime, path: Path, scope: Scope) -> int:
        if not path.is_file():
            raise ModelError(f"{path}: there is no such file")
        sequence = read_state(path, runtime.engine.runner, runtime.identity, scope)
        self.tokens, self.scope, self.used = sequence.tokens[:], scope, time.monotonic()
        runtime.engine.runner.cache.release(sequence)
        return len(self.tokens)

    def erase(self, runtime: Runtime) -> int:
        cache = runtime.engine.runner.cache
        held = cache.known(self.tokens, self.scope)
        cache.forget(self.tokens, self.scope)
        self.tokens, self.used = Prompt(), 0.0
        return held


def choose_slot(slots: list[Slot], wanted: int | None) -> Slot | None:
    """The idle one that was used longest ago, so that the others' texts can still be saved."""
    idle = (slot for slot in slots if not slot.request and wanted in (None, slot.id))
    return min(idle, key=lambda slot: slot.used, default=None)


def slot_file(folder: Path, name: str) -> Path:
    if not _FILE_NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
        rule = f"a plain name of at most {_LONGEST_NAME} bytes, with no folder and no dot at either end"
        raise ApiError(400, f"filename must be {rule}, not {name!r:.80}", "filename")
    if (folder / name).is_symlink() or (folder / name).is_dir():
        raise ApiError(400, f"filename {name!r} is a link or a folder", "filename")
    return folder / name
