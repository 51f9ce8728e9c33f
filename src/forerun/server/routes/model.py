"""What a client may ask about the server and its model, and the tokenizer."""

import math
from importlib.metadata import version

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import StrictInt

from forerun.api import prompts
from forerun.dialects.errors import ApiError
from forerun.dialects.fields import Body, Json, LoraScale, Mixed
from forerun.dialects.native import generation_settings
from forerun.dialects.service import Service
from forerun.errors import naming
from forerun.media.attachments import MEDIA_MARKER
from forerun.server.callers import Caller, Config
from forerun.server.metrics import Metrics

router = APIRouter()


class TokenizeRequest(Body):
    content: str | Mixed = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Body):
    tokens: tuple[StrictInt, ...] = ()


@router.get("/health")
@router.get("/v1/health")
async def health() -> Response:
    return JSONResponse({"status": "ok"})


@router.get("/props")
async def props(client: Caller, config: Config) -> Response:
    runtime, tokenizer = client.model.runtime, client.model.tokenizer
    ends = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    return JSONResponse(
        {
            "default_generation_settings": {
                "params": generation_settings(client.service.config.defaults),
                "n_ctx": runtime.n_ctx,
            },
            "total_slots": client.service.slots.count,
            "model_alias": client.service.name,
            "model_path": _text(str(runtime.file.path)),
            "modalities": {"vision": bool(runtime.vision), "audio": False},
            "media_marker": MEDIA_MARKER,
            "endpoint_slots": config.shows_slots,
            "endpoint_metrics": config.metrics,
            "chat_template": _text(client.model.template.source),
            **{name: "" if token is None else tokenizer.decode([token], special=True) for name, token in ends.items()},
            "build_info": f"forerun {version('forerun')}",
        }
    )


@router.get("/v1/models")
@router.get("/models")
async def models(client: Caller) -> Response:
    return JSONResponse({"object": "list", "data": [_model(client.service)], "has_more": False})


@router.get("/v1/models/{name:path}")
async def model(name: str, client: Caller) -> Response:
    """Any name will do, as it does in a request."""
    return JSONResponse(_model(client.service))


@router.post("/tokenize")
def tokenize(body: TokenizeRequest, client: Caller) -> Response:
    with naming("content"):
        runtime = client.model.runtime
        tokens = prompts.tokenize(runtime, body.content, add_special=body.add_special, parse_special=body.parse_special)

    def piece(token: int) -> str | list[int]:
        spelled = client.model.tokenizer.piece(token, special=True)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return list(spelled)

    return JSONResponse(
        {"tokens": [{"id": token, "piece": piece(token)} for token in tokens] if body.with_pieces else tokens}
    )


@router.post("/detokenize")
def detokenize(body: DetokenizeRequest, client: Caller) -> Response:
    with naming("tokens"):
        pieces = [client.model.tokenizer.piece(token, special=True) for token in body.tokens]
    return JSONResponse({"content": b"".join(pieces).decode(errors="replace")})


@router.get("/lora-adapters")
async def lora_adapters(client: Caller) -> Response:
    loaded = zip(client.model.options["lora"], client.scales(), strict=True)
    return JSONResponse(
        [{"id": at, "path": _text(str(path)), "scale": scale} for at, ((path, _), scale) in enumerate(loaded)]
    )


@router.post("/lora-adapters")
async def set_lora_adapters(body: list[LoraScale], client: Caller) -> Response:
    """For this API key's later requests. Those that are running keep their scales."""
    client.service.scales[client.owner] = client.scales(body)
    return JSONResponse({"success": True})


@router.get("/metrics")
async def metrics(client: Caller, config: Config) -> Response:
    if not config.metrics:
        raise ApiError(501, "this server has no metrics: start it with --metrics")
    return Response(generate_latest(Metrics(client.model)), media_type=CONTENT_TYPE_LATEST)


def _model(service: Service) -> Json:
    runtime, tensors = service.model.runtime, service.model.runtime.file.tensors.values()
    meta = {
        "n_vocab": runtime.limits.vocab_size,
        "n_ctx": runtime.n_ctx,
        "n_ctx_train": runtime.trained_context,
        "n_embd": runtime.embedding_size,
        "n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "size": sum(tensor.data.size for tensor in tensors),
    }
    return {"id": service.name, "object": "model", "created": service.created, "owned_by": "forerun", "meta": meta}


def _text(name: str) -> str:
    """A path, or a string from a file, may hold bytes that are not UTF-8."""
    return name.encode(errors="replace").decode()
