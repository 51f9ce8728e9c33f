"""Embeddings and reranking, in the shapes of OpenAI, llama-server, Jina and Text Embeddings Inference."""

import asyncio
import base64
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import AliasChoices, Field
from pydantic_core import to_json

from forerun.embedding import HIGHEST_NORM, Embedder, normalized
from forerun.engine.embedding import Reading
from forerun.errors import InputError, naming
from forerun.graph.ops import Floats
from forerun.server.errors import ApiError
from forerun.server.fields import Body, Count, LoraScale, Mixed
from forerun.server.run import Json
from forerun.server.service import Caller, Client
from forerun.server.settings import MOST_INPUTS, MOST_VALUES

router = APIRouter()

Result = TypeVar("Result")


class Inputs(Body):
    model: str | None = None
    truncate: bool = False
    lora: list[LoraScale] | None = None


class EmbeddingRequest(Inputs):
    input: str | Mixed | list[str | Mixed] = Field(validation_alias=AliasChoices("input", "content"))
    embd_normalize: Annotated[int, Field(ge=-1, le=HIGHEST_NORM)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


class Document(Body):
    text: str


class RerankRequest(Inputs):
    query: str
    documents: Annotated[list[str | Document], Field(max_length=MOST_INPUTS)] | None = None
    texts: Annotated[list[str], Field(max_length=MOST_INPUTS)] | None = None  # asks for the reply as a bare list
    top_n: Count | None = None
    return_documents: bool = Field(False, validation_alias=AliasChoices("return_documents", "return_text"))


@router.post("/v1/embeddings")
async def openai_embeddings(body: EmbeddingRequest, client: Caller) -> Response:
    if client.settings.pooling == "none":
        raise ApiError(400, "without pooling there is a vector for each token: ask /embeddings for those")
    vectors, usage = await _embed(body, client)

    def entry(index: int, vector: Floats) -> Json:
        packed = body.encoding_format == "base64" and base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return {"object": "embedding", "index": index, "embedding": packed or vector}

    data = [entry(*numbered) for numbered in enumerate(vectors)]
    return await _respond({"object": "list", "model": client.service.name, "data": data, "usage": usage})


@router.post("/embedding")
@router.post("/embeddings")
async def embeddings(body: EmbeddingRequest, client: Caller) -> Response:
    vectors, _ = await _embed(body, client)
    return await _respond(
        [{"index": at, "embedding": one.reshape(-1, one.shape[-1])} for at, one in enumerate(vectors)]
    )


@router.post("/rerank")
@router.post("/reranking")
@router.post("/v1/rerank")
@router.post("/v1/reranking")
async def rerank(body: RerankRequest, client: Caller) -> Response:
    embedder = Embedder(client.runtime, scope=client.scope(body.lora))
    if not embedder.can_rank:
        raise ApiError(501, "this model does not rank documents: that takes a cross-encoder of the BERT family")
    field = "texts" if body.texts else "documents"
    if not (texts := body.texts or [one if isinstance(one, str) else one.text for one in body.documents or ()]):
        raise ApiError(400, "documents must list at least one text", "documents")

    def prepare() -> list[Reading]:
        try:
            embedder.check_query(body.query)
        except InputError as error:
            raise ApiError.of(error).about("query") from None
        return embedder.pairs(body.query, texts, field, truncate=body.truncate)

    scores, usage = await _run(client, prepare, embedder.scores, field)
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]

    def entry(index: int) -> Json:
        text = {"text": texts[index]} if body.return_documents else {}
        if body.texts:
            return {"index": index, "score": scores[index], **text}
        return {"index": index, "relevance_score": scores[index], **({"document": text} if text else {})}

    results = list(map(entry, best))
    whole = {"object": "list", "model": client.service.name, "results": results, "usage": usage}
    return await _respond(results if body.texts else whole)


async def _embed(body: EmbeddingRequest, client: Client) -> tuple[list[Floats], Json]:
    """A list with a token id in it is one input, and any other list is several."""
    embedder, given = Embedder(client.runtime, client.settings.pooling, client.scope(body.lora)), body.input
    several = given if isinstance(given, list) and not any(isinstance(item, int) for item in given) else [given]
    if not 0 < len(several) <= MOST_INPUTS:
        raise ApiError(400, f"input must list from 1 to {MOST_INPUTS} texts, not {len(several)}", "input")
    if (body.dimensions or 0) > (width := client.runtime.program.output_width(hidden=True)):
        raise ApiError(400, f"dimensions must be at most {width}, not {body.dimensions}", "dimensions")
    usual = -1 if embedder.pooling == "none" else client.settings.norm
    norm = usual if body.embd_normalize is None else body.embd_normalize

    def unmixed(index: int, one: object) -> object:
        with naming(f"input[{index}]"):
            return client.service.tokenize(one, add_special=True) if _is_mixed(one) else one  # type: ignore[arg-type]

    def prepare() -> list[Reading]:
        inputs = [unmixed(*numbered) for numbered in enumerate(several)]
        readings = embedder.inputs(inputs, "input", truncate=body.truncate)
        rows = sum(len(reading.tokens) for reading in readings) if embedder.pooling == "none" else len(readings)
        if rows * width > MOST_VALUES:
            raise InputError(f"input: the reply would have {rows * width} numbers, and may have {MOST_VALUES}")
        return readings

    def vectors(readings: list[Reading]) -> Iterator[Floats | None]:
        for vector in embedder.vectors(readings, -1):
            yield None if vector is None else normalized(vector[..., : body.dimensions], norm)

    return await _run(client, prepare, vectors, "input")


def _is_mixed(given: object) -> bool:
    return isinstance(given, list) and any(isinstance(part, str) for part in given)


async def _run(
    client: Client,
    prepare: Callable[[], list[Reading]],
    evaluate: Callable[[list[Reading]], Iterator[Result | None]],
    field: str,
) -> tuple[list[Result], Json]:
    """A turn at a time, so the work of a client that leaves ends with its task."""
    service, results = client.service, list[Result]()
    if service.reading >= client.settings.slots + client.settings.queue:
        raise ApiError(429, "the queue is full: try again later, or raise --max-queue")

    def take_turn(coming: Iterator[Result | None]) -> None:
        while (result := next(coming, None)) is not None:
            results.append(result)

    service.reading += 1
    try:
        async with service.readers:
            readings = await asyncio.to_thread(prepare)
            coming = evaluate(readings)
            while len(results) < len(readings):
                await asyncio.to_thread(take_turn, coming)
    except InputError as error:
        raise ApiError.of(error).about(field) from None
    finally:
        service.reading -= 1
    tokens = sum(len(reading.tokens) for reading in readings)
    return results, {"prompt_tokens": tokens, "total_tokens": tokens}


async def _respond(content: object) -> Response:
    """The standard library takes longer to spell the numbers than a small model to make them."""
    text = await asyncio.to_thread(to_json, content, fallback=lambda array: array.tolist(), inf_nan_mode="null")
    return Response(text, media_type="application/json")
