"""Lists the slots, and saves, restores and erases their texts."""

import time
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from forerun.errors import ContextOverflowError, ModelError
from forerun.server.errors import ApiError
from forerun.server.fields import Body
from forerun.server.run import Json
from forerun.server.service import Caller
from forerun.server.slots import Slot, slot_file

router = APIRouter()


class SlotRequest(Body):
    filename: str = ""


@router.get("/slots")
async def slots(client: Caller, fail_on_no_slot: bool = False) -> Response:
    if not client.settings.shows_slots:
        raise ApiError(501, "this server does not list its slots: start it with --slots")
    states = [_state(slot, client.runtime.n_ctx) for slot in client.service.worker.slots]
    if fail_on_no_slot and all(state["is_processing"] for state in states):
        raise ApiError(503, "no slot available")
    return JSONResponse(states)


@router.post("/slots/{id_slot}")
def act(
    id_slot: int, action: Literal["save", "restore", "erase"], client: Caller, body: SlotRequest | None = None
) -> Response:
    runtime, folder, slots = client.runtime, client.settings.slot_folder, client.service.worker.slots
    if not folder and action != "erase":
        raise ApiError(501, "this server saves no slots: start it with --slot-save-path")
    if not 0 <= id_slot < len(slots):
        raise ApiError(400, f"id_slot must be from 0 to {len(slots) - 1}", "id_slot")
    slot, name = slots[id_slot], body.filename if body else ""
    path = slot_file(folder, name) if folder and action != "erase" else None

    with runtime.engine.lock.alone():
        if slot.request:
            raise ApiError(503, f"slot {id_slot} is busy: try again when its request has ended")
        if action != "restore" and slot.tokens and slot.scope.owner != client.owner:
            raise ApiError(403, f"slot {id_slot} holds the text of another API key")
        if not path:
            return JSONResponse({"id_slot": id_slot, "n_erased": slot.erase(runtime)})
        started = time.perf_counter()
        try:
            count = slot.save(runtime, path) if action == "save" else slot.restore(runtime, path, client.scope())
        except (ModelError, ContextOverflowError) as error:
            raise ApiError(400, f"filename {str(error).replace(str(path), name)}", "filename") from None
        tokens, size = ("n_saved", "n_written") if action == "save" else ("n_restored", "n_read")
        result = {"id_slot": id_slot, "filename": name, tokens: count, size: path.stat().st_size}
    return JSONResponse(result | {"timings": {f"{action}_ms": 1e3 * (time.perf_counter() - started)}})


def _state(slot: Slot, n_ctx: int) -> Json:
    request = slot.request
    progress = (
        {"has_next_token": True, "n_decoded": len(request.output), "n_remain": request.budget} if request else None
    )
    state = {"id": slot.id, "n_ctx": n_ctx, "is_processing": bool(request), "n_tokens": len(slot.tokens)}
    return state | ({"next_token": [progress]} if progress else {})
