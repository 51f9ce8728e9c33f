"""The public `LLM` class."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack, overload

import numpy as np

from forerun.drafting.options import DraftOptions
from forerun.drafting.protocols import Drafter
from forerun.engine.context import Context
from forerun.engine.request import Completion, Request
from forerun.errors import InputError
from forerun.graph.backend import BackendOptions
from forerun.graph.ops import Floats
from forerun.runtime import ModelName, Runtime
from forerun.sampling import SamplingOptions

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """The options of one generation. `docs/python.md` gives their defaults."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    ignore_eos: bool


class LLM:
    """A loaded model. Threads may share one, and their requests are then batched together."""

    def __init__(
        self,
        model: ModelName,
        *,
        n_ctx: int | None = None,
        threads: int | None = None,
        draft: Literal["auto", "off", "ngram-cache"] | Drafter = "auto",
        draft_max: int = 16,
        draft_model: ModelName | None = None,
        lookup_cache_static: ModelName | None = None,
        lookup_cache_dynamic: ModelName | None = None,
        n_ubatch: int = 512,
        cache_type_k: str = "f16",
        cache_type_v: str = "f16",
        cache_ram: int | None = None,
        repack: bool | None = None,
    ) -> None:
        """`model` is a GGUF file, a Hugging Face folder or `org/repo[:QUANT]`. `cache_ram` is in MiB."""
        options = BackendOptions(
            n_ctx=_whole("n_ctx", n_ctx or 0, 0),
            step_rows=_whole("n_ubatch", n_ubatch, 1),
            threads=None if threads is None else _whole("threads", threads, 1),
            key_type=str(cache_type_k).lower(),
            value_type=str(cache_type_v).lower(),
            cache_bytes=None if cache_ram is None else _whole("cache_ram", cache_ram, 1) << 20,
            repack=None if repack is None else bool(repack),
        )
        static, dynamic = (Path(path) if path else None for path in (lookup_cache_static, lookup_cache_dynamic))
        drafting = DraftOptions(draft, _whole("draft_max", draft_max, 0), draft_model, static, dynamic)
        self._open: Runtime | None = Runtime(model, options, drafting)
        # A program that never calls `close` still saves what it has learned.
        self._save = weakref.finalize(self, self._open.close) if dynamic else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Saves the dynamic lookup cache. The memory is freed once running requests and open contexts have ended."""
        self._open = None
        if self._save:
            self._save()

    @property
    def n_ctx(self) -> int:
        """The most tokens in a prompt and its output together."""
        return self._runtime.n_ctx

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[Options]) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Unpack[Options]) -> Completion | list[Completion]:
        """Continues a text or a list of ids. A list of prompts is run as one batch, and gives a list."""
        many = isinstance(prompt, list | tuple) and all(
            isinstance(one, str | list | tuple | np.ndarray) for one in prompt
        )
        runtime = self._runtime
        requests = [self._request(runtime.encode(one), options) for one in (prompt if many and prompt else [prompt])]
        completions = runtime.engine.complete(requests)
        return completions if many else completions[0]

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """The assistant's next message. Control tokens that a message spells out stay ordinary text."""
        return self.generate(self._runtime.template.encode(messages), **options)

    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> Iterator[str]:
        """The text of `generate` or `chat`, in whole characters as it comes. Closing the iterator stops the work."""
        runtime = self._runtime
        return (piece.text for piece in runtime.engine.stream(self._request(runtime.encode(prompt), options)))

    async def astream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> AsyncIterator[str]:
        """`stream` for asyncio. The steps run in the loop's thread pool."""
        runtime = self._runtime
        request = self._request(await asyncio.to_thread(runtime.encode, prompt), options)
        pieces = runtime.engine.stream(request)
        try:
            while piece := await asyncio.to_thread(next, pieces, None):
                yield piece.text
        finally:
            request.cancelled = True

    def tokenize(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS and EOS where the vocabulary asks; `parse_special` reads control tokens' spellings."""
        return self._runtime.tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, ids: Iterable[int], special: bool = False) -> str:
        """With `special`, control tokens are spelled out."""
        ids = list(ids)
        return self._runtime.tokenizer.decode(self._runtime.limits.token_ids(ids), special=special) if ids else ""

    def logits(self, ids: Sequence[int]) -> Floats:
        """The logits that follow each token: float32, one row per token."""
        ids = self._runtime.limits.token_ids(ids)
        with self.context() as context:
            sequence, batch = context.sequence(), context.batch(len(ids))
            batch.add(sequence, ids, output="all")
            return context.decode(batch)[sequence]

    def context(self) -> Context:
        """The low-level interface, for a loop of one's own."""
        return Context(self._runtime.engine)

    @property
    def _runtime(self) -> Runtime:
        if not self._open:
            raise InputError("the model is closed")
        return self._open

    def _request(self, prompt: list[int], options: Options) -> Request:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InputError(f"unknown option {min(unknown)!r}; known: {', '.join(Options.__annotations__)}")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        sampling = SamplingOptions(**{f.name: given[f.name] for f in fields(SamplingOptions) if f.name in given})
        stop = given.get("stop", [])
        stop = [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) for text in stop):
            raise InputError("stop must be a string or a list of strings")
        max_tokens = _whole("max_tokens", given.get("max_tokens", -1), -1)
        return self._runtime.request(prompt, None if max_tokens < 0 else max_tokens, sampling, stop=stop)


def _whole(name: str, value: object, lowest: int) -> int:
    if not isinstance(value, Integral) or not lowest <= int(value) < 2**31:
        raise InputError(f"{name} must be a whole number from {lowest} to {2**31 - 1}, not {value!r}")
    return int(value)
