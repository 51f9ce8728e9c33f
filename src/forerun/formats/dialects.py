"""Files of Ollama and of early converters, restated as llama.cpp's converter writes them today.

Their own engines had the missing facts built in. Without these, most such files would run and give poor text.
"""

from typing import TYPE_CHECKING

from forerun.errors import ModelError

if TYPE_CHECKING:
    from forerun.formats.gguf import GGUFFile

_ENDINGS = {".ssm_dt": ".ssm_dt.bias", ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"}
_SIGNS_OF_OLLAMA = ("gemma3.rope.local.freq_base", "gemma3.vision.block_count", "gemma3.mm.tokens_per_image")


def standardise(file: "GGUFFile") -> None:
    """Changes the keys and the tensors' names in memory."""
    keys, tensors = file.metadata, file.tensors
    for old, new in _ENDINGS.items():
        for name in [name for name in tensors if name.endswith(old)]:
            tensors.setdefault(name.removesuffix(old) + new, tensors.pop(name))
    if "blk.0.ffn_gate.0.weight" in tensors:
        raise ModelError(f"{file.path}: it keeps its experts one by one, as before April 2024; get a newer file")

    match architecture := file.get("general.architecture", str, ""):
        case "gemma2" if "gemma2.attention.sliding_window" not in keys:
            _supply(file, {"attention.sliding_window": 4096})
            _supply(file, {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0})
        case "gemma3" if "gemma3.rope.freq_base" not in keys or keys.keys() & _SIGNS_OF_OLLAMA:
            _complete_gemma3(file)
        case "gemma4" if file.get("tokenizer.ggml.model", str, "") == "llama" and "tokenizer.ggml.merges" in keys:
            keys["tokenizer.ggml.model"] = "gemma4"  # its scores only number the tokens
        case "qwen35" | "qwen35moe" if not file.get(f"{architecture}.ssm.v_head_reordered", bool, True):
            raise ModelError(f"{file.path}: its value heads are in the checkpoint's order, which is not supported")


def _complete_gemma3(file: "GGUFFile") -> None:
    bases = {
        "rope.freq_base": file.get("gemma3.rope.global.freq_base", float, 1e6),
        "rope.freq_base_swa": file.get("gemma3.rope.local.freq_base", float, 1e4),
    }
    _supply(file, {**bases, "attention.layer_norm_rms_epsilon": 1e-6})
    sees_images = any(name.startswith("v.") for name in file.tensors)
    if sees_images or file.get("gemma3.context_length", int, 0) >= 131072:  # the sizes from 4B on
        _supply(file, {"rope.scaling.factor": 8.0})
    file.metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    tokens, table = file.get("tokenizer.ggml.tokens", list, []), file.tensors.get("token_embd.weight")
    if table and table.shape[:1] == (len(tokens) - 1,):  # the last stands for an image, and has no row
        tokens.pop()


def _supply(file: "GGUFFile", values: dict[str, float]) -> None:
    for key, value in values.items():
        file.metadata.setdefault(f"{file.architecture}.{key}", value)
