"""What a client may ask about the server and its model, and the tokenizer."""

import math
from importlib.metadata import version

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import StrictInt

from forerun.errors import InputError
from forerun.media.attachments import MEDIA_MARKER
from forerun.server.errors import ApiError
from forerun.server.fields import Body, LoraScale, Mixed
from forerun.server.routes.native import generation_settings
from forerun.server.run import Json
from forerun.server.service import Caller, Service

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
async def props(client: Caller) -> Response:
    runtime, settings, tokenizer = client.runtime, client.settings, client.runtime.tokenizer
    ends = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    return JSONResponse(
        {
            "default_generation_settings": {
                "params": generation_settings(settings.sampling, settings.generation),
                "n_ctx": runtime.n_ctx,
            },
            "total_slots": settings.slots,
            "model_alias": client.service.name,
            "model_path": _text(str(runtime.file.path)),
            "modalities": {"vision": bool(runtime.vision), "audio": False},
            "media_marker": MEDIA_MARKER,
            "endpoint_slots": settings.shows_slots,
            "endpoint_metrics": settings.metrics,
            "chat_template": _text(runtime.template.source),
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
    try:
        tokens = client.service.tokenize(body.content, add_special=body.add_special, parse_special=body.parse_special)
    except InputError as error:
        raise ApiError(400, f"content: {error}", "content") from None

    def piece(token: int) -> str | list[int]:
        spelled = client.runtime.tokenizer.piece(token, special=True)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return list(spelled)

    return JSONResponse(
        {"tokens": [{"id": token, "piece": piece(token)} for token in tokens] if body.with_pieces else tokens}
    )


@router.post("/detokenize")
def detokenize(body: DetokenizeRequest, client: Caller) -> Response:
    try:
        pieces = [client.runtime.tokenizer.piece(token, special=True) for token in body.tokens]
    except InputError as error:
        raise ApiError(400, f"tokens: {error}", "tokens") from None
    return JSONResponse({"content": b"".join(pieces).decode(errors="replace")})


@router.get("/lora-adapters")
async def lora_adapters(client: Caller) -> Response:
    loaded = zip(client.settings.lora, client.service.scales, strict=True)
    return JSONResponse(
        [{"id": at, "path": _text(str(path)), "scale": scale} for at, ((path, _), scale) in enumerate(loaded)]
    )


@router.post("/lora-adapters")
async def set_lora_adapters(body: list[LoraScale], client: Caller) -> Response:
    """For later requests. Those that are running keep their scales."""
    client.service.scales = client.service.scales_of(body)
    return JSONResponse({"success": True})


@router.get("/metrics")
async def metrics(client: Caller) -> Response:
    if not client.settings.metrics:
        raise ApiError(501, "this server has no metrics: start it with --metrics")
    return Response(client.service.worker.metrics.text(), media_type=CONTENT_TYPE_LATEST)


def _model(service: Service) -> Json:
    runtime, tensors = service.runtime, service.runtime.file.tensors.values()
    meta = {
        "n_vocab": runtime.limits.vocab_size,
        "n_ctx": runtime.n_ctx,
        "n_ctx_train": runtime.trained_context,
        "n_embd": runtime.program.output_width(hidden=True),
        "n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "size": sum(tensor.data.size for tensor in tensors),
    }
    return {"id": service.name, "object": "model", "created": service.created, "owned_by": "forerun", "meta": meta}


def _text(name: str) -> str:
    """A path, or a string from a file, may hold bytes that are not UTF-8."""
    return name.encode(errors="replace").decode()
