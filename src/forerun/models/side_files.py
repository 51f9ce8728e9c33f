"""The GGUF files that are published beside a model and are none themselves, told apart by their headers."""

import re
from enum import StrEnum

from forerun.formats.gguf import GGUFFile

_DRAFT_ARCHITECTURE = re.compile(r"(^|[-_])(eagle\d*|dflash|dspark|assistant|mtp)($|[-_])")


class SideFile(StrEnum):
    PROJECTOR = "a projector"
    IMATRIX = "an importance matrix"
    ADAPTER = "a LoRA adapter"
    CONTROL_VECTOR = "a control vector"
    DRAFT_HEAD = "a draft head"
    VOCABULARY = "a vocabulary"
    UNREADABLE = "a side file that cannot be read"


_BY_TYPE = {"mmproj": SideFile.PROJECTOR, "imatrix": SideFile.IMATRIX, "adapter": SideFile.ADAPTER}
_BY_ARCHITECTURE = {"clip": SideFile.PROJECTOR, "controlvector": SideFile.CONTROL_VECTOR}


def side_file(file: GGUFFile) -> SideFile | None:
    """None for a model, whether or not forerun knows its architecture."""
    kind, architecture = (str(file.metadata.get(f"general.{key}", "")) for key in ("type", "architecture"))
    if found := _BY_TYPE.get(kind) or _BY_ARCHITECTURE.get(architecture):
        return found
    if not file.tensors:
        return SideFile.VOCABULARY
    if _DRAFT_ARCHITECTURE.search(architecture) or _has_only_prediction_layers(file, architecture):
        return SideFile.DRAFT_HEAD
    return None


def _has_only_prediction_layers(file: GGUFFile, architecture: str) -> bool:
    """A multi-token prediction head has its model's architecture and keys, and none of the model's own layers."""
    layers, ahead = (file.metadata.get(f"{architecture}.{key}") for key in ("block_count", "nextn_predict_layers"))
    if type(layers) is not int or type(ahead) is not int or not ahead:
        return False
    has_any = any(".nextn." in name for name in file.tensors)
    return has_any and (layers <= ahead or not any(name.startswith("blk.0.") for name in file.tensors))
