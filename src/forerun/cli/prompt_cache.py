"""`--prompt-cache`: a saved state that spares `run` the evaluation of its prompt."""

import logging
from pathlib import Path

from forerun.api.model import Model
from forerun.api.requests import GenerateRequest
from forerun.cache.saved import is_current
from forerun.engine.lane import Lane
from forerun.engine.request import Timings
from forerun.errors import ModelError
from forerun.graph.prompt import Prompt

log = logging.getLogger(__name__)


class PromptCache:
    """Loading puts the state in the engine's prefix index, where any request finds what it shares with it."""

    def __init__(self, model: Model, path: Path, *, read_only: bool) -> None:
        self._model, self._path, self._read_only = model, path, read_only
        self.tokens = Prompt()
        self._current = False
        if path.exists() and (path.stat().st_size or not path.is_file()):
            with model.runtime.context() as context:
                self.tokens = context.load(path).tokens[:]
            self._current = is_current(path, model.runtime.identity)
        elif not read_only and not path.resolve().parent.is_dir():
            raise ModelError(f"{path}: its folder does not exist")

    def prepare(self, prompt: Prompt) -> Timings:
        """Evaluates and saves a prompt that the file lacks, before anything can interrupt the reply."""
        shared = self.tokens.common_prefix(prompt)
        log.log(
            logging.WARNING if self.tokens and 2 * shared < len(prompt) else logging.INFO,
            "%s matches %d of the prompt's %d tokens",
            *(self._path, shared, len(prompt)),
        )
        if self._read_only or (self._current and shared == len(prompt)):
            return Timings()
        (done,) = self._model.submit(GenerateRequest([prompt], {"temperature": 0, "max_tokens": 1})).result()
        self._save(prompt)
        return done.timings

    def save_output(self, lane: Lane) -> None:
        if lane.moved:
            log.warning("\nthe output is not saved in %s, since a shift or self-extend has moved it", self._path)
        else:
            self._save(lane.tokens)

    def _save(self, tokens: Prompt) -> None:
        if not self._read_only:
            with self._model.runtime.context() as context:
                context.save(context.sequence(tokens), self._path)
