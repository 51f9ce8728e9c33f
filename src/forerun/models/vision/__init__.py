"""The encoders of pictures, as llama.cpp's `--mmproj` files hold them. Each file here is one family."""

from forerun.errors import ModelError
from forerun.formats.gguf import GGUFFile
from forerun.models.llama import LLAMA_7B
from forerun.models.settings import Config, Settings
from forerun.models.vision.gemma3 import Gemma3
from forerun.models.vision.gemma4 import Gemma4
from forerun.models.vision.gemma4_unified import Gemma4Unified
from forerun.models.vision.idefics3 import Idefics3
from forerun.models.vision.llava import Llava
from forerun.models.vision.pixtral import Pixtral
from forerun.models.vision.qwen2vl import Qwen2Vl
from forerun.models.vision.qwen3vl import Qwen3Vl
from forerun.models.vision.qwen25vl import Qwen25Vl
from forerun.models.vision.tower import TokenLimits, Tower

# The first that fits a checkpoint converts it, and some of Pixtral's have LLaVA's class.
_FAMILIES = Gemma3, Gemma4, Gemma4Unified, Idefics3, Pixtral, Llava, Qwen2Vl, Qwen25Vl, Qwen3Vl
TOWERS: dict[str, type[Tower]] = {tower.checkpoint.projector: tower for tower in _FAMILIES}
WRAPPERS = {name for tower in _FAMILIES if tower.checkpoint.wraps_any_model for name in tower.checkpoint.classes}


def wrapped_model(config: Config) -> tuple[str, Config]:
    """The class and the config of the text model inside one of the `WRAPPERS`."""
    kind = Settings(config).section("text_config").get("model_type", "llama")
    return f"{str(kind).capitalize()}ForCausalLM", {**LLAMA_7B, **config}


def load(file: GGUFFile, limits: TokenLimits) -> Tower:
    if file.architecture != "clip":
        raise ModelError(f"{file.path} is not a projector: its architecture is {file.architecture!r:.40}, not 'clip'")
    if not file.get("clip.has_vision_encoder", bool, True):
        raise ModelError(f"{file.path}: this projector is not for images")
    kind = file.get("clip.projector_type", str, "") or file.get("clip.vision.projector_type", str, "mlp")
    if kind not in TOWERS:
        raise ModelError(f"{file.path}: unknown projector type {kind!r:.40}; known: {', '.join(TOWERS)}")
    return TOWERS[kind](file, limits)
