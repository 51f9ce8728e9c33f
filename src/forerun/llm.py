"""The public `LLM` class."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack, overload

import numpy as np

from forerun.drafting.options import DraftOptions
from forerun.drafting.protocols import Drafter
from forerun.embedding import Embedder
from forerun.engine.context import Context, file_path
from forerun.engine.generation import GenerationOptions, whole
from forerun.engine.request import Completion, Piece, Request
from forerun.errors import InputError
from forerun.graph import prompt as prompts
from forerun.graph.backend import BackendOptions
from forerun.graph.ops import Floats
from forerun.media.options import MediaOptions
from forerun.models.adjustments import Adjustments, rope_overrides
from forerun.runtime import ModelName, Runtime
from forerun.sampling import SamplingOptions
from forerun.sampling.options import Bias

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Pooling = Literal["none", "mean", "cls", "last"]
# A mapping's keys are invariant, so a dict[str, float] is no Mapping[ModelName, float].
ScaledFiles = ModelName | Sequence[ModelName] | Mapping[str, float] | Mapping[Path, float] | Mapping[ModelName, float]


class Options(TypedDict, total=False):
    """The options of one generation. `docs/python.md` and `docs/sampling.md` give their defaults."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    ignore_eos: bool
    special: bool
    context_shift: bool
    n_keep: int
    grp_attn_n: int
    grp_attn_w: int
    cfg_negative_prompt: Prompt | Messages | None
    cfg_scale: float
    grammar: str | None
    json_schema: Mapping[str, Any] | None
    logit_bias: Mapping[int, Bias] | Sequence[tuple[int, Bias]]
    samplers: Sequence[str]
    min_keep: int
    typical_p: float
    top_n_sigma: float
    xtc_probability: float
    xtc_threshold: float
    dynatemp_range: float
    dynatemp_exponent: float
    repeat_last_n: int
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    mirostat: int
    mirostat_tau: float
    mirostat_eta: float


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
        threads_batch: int | None = None,
        chat_template: str | None = None,
        lora: ScaledFiles = (),
        control_vectors: ScaledFiles = (),
        control_vector_layers: tuple[int, int] | None = None,
        rope_scaling: Literal["none", "linear", "yarn"] | None = None,
        rope_freq_base: float | None = None,
        rope_freq_scale: float | None = None,
        mmproj: ModelName | bool = True,
        image_min_tokens: int | None = None,
        image_max_tokens: int | None = None,
        device: str | None = None,
        n_gpu_layers: int | None = None,
    ) -> None:
        """`model` is a GGUF file, a Hugging Face folder or `org/repo[:QUANT]`. `cache_ram` is in MiB."""
        options = BackendOptions(
            n_ctx=whole("n_ctx", n_ctx or 0, 0),
            step_rows=whole("n_ubatch", n_ubatch, 1),
            threads=None if threads is None else whole("threads", threads, 1),
            batch_threads=None if threads_batch is None else whole("threads_batch", threads_batch, 1),
            key_type=str(cache_type_k).lower(),
            value_type=str(cache_type_v).lower(),
            cache_bytes=None if cache_ram is None else whole("cache_ram", cache_ram, 1) << 20,
            repack=None if repack is None else bool(repack),
            device=device,
            device_layers=None if n_gpu_layers is None else whole("n_gpu_layers", n_gpu_layers, -1),
        )
        static = file_path("lookup_cache_static", lookup_cache_static) if lookup_cache_static else None
        dynamic = file_path("lookup_cache_dynamic", lookup_cache_dynamic) if lookup_cache_dynamic else None
        drafting = DraftOptions(draft, whole("draft_max", draft_max, 0), draft_model, static, dynamic)
        rope = rope_overrides(rope_scaling, rope_freq_base, rope_freq_scale)
        adjustments = Adjustments(_scaled(lora), _scaled(control_vectors), control_vector_layers, rope)
        if not isinstance(mmproj, str | os.PathLike | bool | None):
            raise InputError(f"mmproj must be a file, True or False, not {mmproj!r:.40}")
        media = MediaOptions(
            mmproj is not False if isinstance(mmproj, bool | None) else file_path("mmproj", mmproj),
            None if image_min_tokens is None else whole("image_min_tokens", image_min_tokens, 1),
            None if image_max_tokens is None else whole("image_max_tokens", image_max_tokens, 1),
        )
        self._open: Runtime | None = Runtime(model, options, drafting, adjustments, chat_template, media)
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

    @property
    def end_tokens(self) -> frozenset[int]:
        """The ids with which the model ends a text or a turn."""
        return self._runtime.tokenizer.end_of_generation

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
        runtime = self._runtime
        return runtime.engine.complete([self._request(runtime.template.encode(messages), options)])[0]

    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> Iterator[str]:
        """The text of `generate` or `chat`, in whole characters as it comes. Closing the iterator stops the work."""
        runtime = self._runtime
        return self._texts(runtime.engine.stream(self._request(runtime.encode(prompt), options)))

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

    @overload
    def embed(  # type: ignore[overload-overlap]
        self, texts: str, *, pooling: Pooling | None = None, normalize: bool | int = True, truncate: bool = False
    ) -> Floats: ...
    @overload
    def embed(
        self, texts: Sequence[Prompt], *, pooling: Literal["none"], normalize: bool | int = True, truncate: bool = False
    ) -> list[Floats]: ...
    @overload
    def embed(
        self,
        texts: Sequence[Prompt],
        *,
        pooling: Literal["mean", "cls", "last"] | None = None,
        normalize: bool | int = True,
        truncate: bool = False,
    ) -> Floats: ...
    def embed(
        self,
        texts: str | Sequence[Prompt],
        *,
        pooling: Pooling | None = None,
        normalize: bool | int = True,
        truncate: bool = False,
    ) -> Floats | list[Floats]:
        """A float32 row for each text, or one vector for a string. With pooling "none", a matrix in place of each."""
        embedder, alone = Embedder(self._runtime, pooling), isinstance(texts, str)
        readings = embedder.inputs([texts] if alone else _listed("texts", texts), "texts", truncate=truncate)
        norm = (2 if normalize else -1) if isinstance(normalize, bool) else normalize
        vectors = [vector for vector in embedder.vectors(readings, norm) if vector is not None]
        if alone or embedder.pooling == "none":
            return vectors[0] if alone else vectors
        return np.array(vectors, np.float32).reshape(-1, self._runtime.program.output_width(hidden=True))

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> Floats:
        """A cross-encoder's score for each document, in their order. Higher is more relevant."""
        embedder = Embedder(self._runtime)
        scores = embedder.scores(embedder.pairs(query, _listed("documents", documents), truncate=truncate))
        return np.array([score for score in scores if score is not None], np.float32)

    def tokenize(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS and EOS where the vocabulary asks; `parse_special` reads control tokens' spellings."""
        return self._runtime.tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, ids: Iterable[int], special: bool = False) -> str:
        """With `special`, control tokens are spelled out."""
        if not isinstance(ids, Iterable):
            raise InputError(f"expected a list of token ids, not {ids!r:.40}")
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
        return self._runtime.context()

    @property
    def _runtime(self) -> Runtime:
        if not self._open:
            raise InputError("the model is closed")
        return self._open

    def _texts(self, pieces: Iterator[Piece]) -> Iterator[str]:
        """Keeps `self` alive, whose end would save the dynamic cache before the stream has added to it."""
        for piece in pieces:
            yield piece.text

    def _request(self, prompt: prompts.Prompt, options: Options) -> Request:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InputError(f"unknown option {min(unknown)!r}; known: {', '.join(Options.__annotations__)}")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        sampling = SamplingOptions(**{f.name: given.pop(f.name) for f in fields(SamplingOptions) if f.name in given})
        return self._runtime.request(prompt, sampling, GenerationOptions(**given))


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InputError(f"{name} must be a list, not {items!r:.40}")
    return list(items)


def _scaled(files: ScaledFiles) -> list[tuple[Path, float]]:
    paths = [files] if isinstance(files, str | os.PathLike) else files
    if not isinstance(paths, list | tuple | Mapping) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"expected a file, a list of files, or a dict from files to scales, not {files!r:.60}")
    scaled = paths.items() if isinstance(paths, Mapping) else [(path, 1.0) for path in paths]
    return [(file_path("an adapter", path), scale) for path, scale in scaled]
