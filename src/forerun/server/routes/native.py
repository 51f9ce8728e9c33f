"""llama-server's own completion and infill."""

import math
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import asdict
from functools import reduce
from typing import Annotated, Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import Field, field_validator

from forerun.engine.generation import GenerationOptions, Scoring
from forerun.graph.prompt import Prompt
from forerun.sampling import SamplingOptions
from forerun.sampling.scores import Score
from forerun.server import prompts
from forerun.server.errors import ApiError
from forerun.server.fields import Generation, Mixed
from forerun.server.infill import Snippet, infill_prompt
from forerun.server.run import Json, Run, timings
from forerun.server.service import Caller, Client
from forerun.server.streams import event_stream
from forerun.server.worker import Job

router = APIRouter()


class NativeFields(Generation):
    return_tokens: bool = False
    response_fields: Annotated[list[str], Field(max_length=256)] = Field(default_factory=list)


class NativeRequest(NativeFields):
    prompt: prompts.Prompts
    image_data: Any = None  # llama-server's old way to give images, which must not be dropped in silence

    @field_validator("image_data")
    @classmethod
    def _refuse(cls, images: object) -> None:
        if images:
            raise ValueError("give images as the prompt's multimodal_data")


class InfillRequest(NativeFields):
    input_prefix: str | Mixed
    input_suffix: str | Mixed
    input_extra: list[Snippet] = Field(default_factory=list)
    prompt: str | Mixed = ""


@router.post("/completion")
@router.post("/completions")
async def completion(body: NativeRequest, client: Caller) -> Response:
    return await _respond(body, client, prompts.reader(client.service, body.prompt), "prompt")


@router.post("/infill")
async def infill(body: InfillRequest, client: Caller) -> Response:
    parts = body.input_prefix, body.input_suffix, body.input_extra, body.prompt
    return await _respond(body, client, lambda: [Prompt(infill_prompt(client.service, *parts))], "input_prefix")


def generation_settings(sampling: SamplingOptions, options: GenerationOptions) -> Json:
    biases = [{"token": token, "bias": bias if math.isfinite(bias) else None} for token, bias in sampling.biases()]
    settings = {name: value for name, value in asdict(sampling).items() if name not in ("cfg_scale", "json_schema")}
    return settings | {
        "seed": 2**32 - 1 if sampling.seed is None else sampling.seed,
        "grammar": sampling.grammar or "",
        "logit_bias": biases,
        **dict.fromkeys(("n_predict", "max_tokens"), options.max_tokens),
        **{"stop": options.stops, "n_keep": options.n_keep, "n_discard": options.n_discard},
        "n_probs": options.scoring.top if options.scoring else 0,
    }


async def _respond(body: NativeFields, client: Client, read: Callable[[], list[Prompt]], field: str) -> Response:
    scoring = Scoring(body.n_probs, filtered=body.post_sampling_probs) if body.n_probs else None
    run = await client.start(body, read, field, scoring)
    if body.stream:
        return event_stream(_events(body, client, run), ApiError.body)
    await run.wait()
    results = [
        _result(
            body,
            client,
            run,
            job,
            job.request.result().text,
            job.request.output * body.return_tokens,
            job.request.scores,
        )
        for job in run.jobs
    ]
    return JSONResponse(results if len(results) > 1 else results[0])


async def _events(body: NativeFields, client: Client, run: Run) -> AsyncIterator[Json]:
    counts = dict.fromkeys(run.jobs, 0)
    async for job, text, tokens, scores, drafted, last in run.updates():
        counts[job] += len(tokens)
        if tokens or text:
            event = _event(body, run, job, text, tokens, scores) | {"stop": False, "tokens_predicted": counts[job]}
            yield event | ({"drafted": drafted} if body.return_drafts else {})
        if last:
            yield _result(body, client, run, job, "", [], [])


def _event(body: NativeFields, run: Run, job: Job, text: str, tokens: list[int], scores: Iterable[Score]) -> Json:
    event = {
        "index": job.index,
        "content": text,
        "tokens": tokens,
        "id_slot": job.slot,
        "tokens_evaluated": len(job.prompt),
    }
    if entries := run.logprobs(scores):
        event["completion_probabilities"] = list(map(_as_chance, entries)) if body.post_sampling_probs else entries
    return event


def _as_chance(entry: Json) -> Json:
    chance = {key: entry[key] for key in ("id", "token", "bytes")} | {"prob": math.exp(entry["logprob"])}
    return chance | ({"top_probs": list(map(_as_chance, entry["top_logprobs"]))} if "top_logprobs" in entry else {})


def _result(
    body: NativeFields, client: Client, run: Run, job: Job, text: str, tokens: list[int], scores: Iterable[Score]
) -> Json:
    request, completion = job.request, job.request.result()
    stop_type = "limit" if completion.finish_reason == "length" else "word" if request.stopping_word else "eos"
    result = _event(body, run, job, text, tokens, scores) | {
        "stop": True,
        "stop_type": stop_type,
        "stopping_word": request.stopping_word or "",
        "truncated": request.lanes[0].dropped > 0
        or (stop_type == "limit" and len(request.tokens) >= client.runtime.n_ctx),
        "has_new_line": "\n" in completion.text,
        "model": client.service.name,
        "prompt": client.runtime.tokenizer.decode(job.prompt.text(), special=True),
        "tokens_predicted": len(completion.tokens),
        "tokens_cached": len(request.tokens) - bool(completion.tokens),
        "generation_settings": generation_settings(run.sampling, run.options) | {"seed": request.sampler.seed},
        "timings": timings(request.timings),
    }
    if not body.response_fields:
        return result
    chosen = {path: reduce(_step, path.split("/"), result) for path in body.response_fields}
    return {path: value for path, value in chosen.items() if value is not None}


def _step(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
