"""Tiny random checkpoints of the vision families, with their image processors, and pictures to show them."""

import base64
import copy
import io

import numpy as np
import transformers
from PIL import Image

from forerun.cli import main
from tests.checkpoints import CONFIG, GEMMA, HYBRID, randomize, save_tokenizer

MARKUP = ["<image>", "<|vision_start|>", "<|vision_end|>", "<start_of_image>", "<end_of_image>"]
MARKUP += ["<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in "123" for c in "123")]
IMAGE = 320  # the id of the first of these
TEXT = CONFIG | {"vocab_size": IMAGE + len(MARKUP), "max_position_embeddings": 1024, "pad_token_id": 0}
VIT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
QWEN_VIT = {"depth": 4, "num_heads": 2, "patch_size": 4, "hidden_size": 64, "intermediate_size": 96}
QWEN = {"image_token_id": IMAGE, "video_token_id": 0, "vision_start_token_id": 321, "vision_end_token_id": 322}
QWEN_PIXELS = "Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 8 * 64, "longest_edge": 4096 * 64}}
QWEN3_VIT = QWEN_VIT | {"out_hidden_size": 64, "num_position_embeddings": 49}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}


def rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": list(sections)}}


# Each family's model type, its settings, those of its text model and its encoder, and its image processor.
FAMILIES = {
    "smolvlm": (
        "idefics3",
        {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0},
        {"model_type": "llama"},
        VIT | {"image_size": 32},
        ("Idefics3", {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}),
    ),
    "gemma3": (
        "gemma3",
        {"image_token_index": IMAGE, "boi_token_index": 323, "eoi_token_index": 324, "mm_tokens_per_image": 81},
        GEMMA | {"query_pre_attn_scalar": 32, "sliding_window": 90},
        VIT | {"image_size": 72},
        ("Gemma3", {"size": {"height": 72, "width": 72}}),
    ),
    "llava": (
        "llava",
        {"image_token_index": IMAGE},
        {"model_type": "llama"},
        VIT | {"model_type": "clip_vision_model", "image_size": 36},
        ("CLIP", {"size": {"shortest_edge": 36}, "crop_size": {"height": 36, "width": 36}}),
    ),
    "qwen2vl": ("qwen2_vl", QWEN, rope(2, 3, 3), QWEN_VIT | {"embed_dim": 32, "mlp_ratio": 2}, QWEN_PIXELS),
    "qwen25vl": (
        "qwen2_5_vl",
        QWEN,
        rope(2, 3, 3),
        QWEN_VIT | {"out_hidden_size": 64, "window_size": 32, "fullatt_block_indexes": [1, 3]},
        QWEN_PIXELS,
    ),
    "qwen3vl": (
        "qwen3_vl",
        QWEN,
        rope(6, 5, 5) | {"head_dim": 32, "num_hidden_layers": 3},
        QWEN3_VIT | {"deepstack_visual_indexes": [0, 2]},
        QWEN_PIXELS,
    ),
    "qwen35": ("qwen3_5", QWEN, HYBRID, QWEN3_VIT, QWEN_PIXELS),
}


def make_sighted(folder, family):
    """Saves a checkpoint, and returns its model and its image processor."""
    kind, outer, text, vision, (processor, pixels) = copy.deepcopy(FAMILIES[family])
    config = transformers.AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=vision, **outer)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    for parameter in model.parameters():
        if parameter.ndim > 3:  # a patch's convolution, which sums over more than its last axis
            parameter.data /= (parameter[0].numel() / parameter.shape[-1]) ** 0.5
    model.save_pretrained(folder)
    save_tokenizer(folder, MARKUP)
    processor = getattr(transformers, f"{processor}ImageProcessorPil")(**pixels, **COLOURS)
    processor.save_pretrained(folder)
    return model.eval(), processor


def convert_both(folder, outtype):
    for name, flags in ("model", []), ("mmproj", ["--mmproj"]):
        assert main(["convert", str(folder), "-o", str(folder / f"{name}.gguf"), "--outtype", outtype, *flags]) == 0


def make_converted(folder, family, outtype):
    """A folder with nothing but model.gguf and mmproj.gguf."""
    make_sighted(folder, family)
    convert_both(folder, outtype)
    for path in folder.iterdir():
        if path.suffix != ".gguf":
            path.unlink()
    return folder


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def asking(*parts):
    """A user's message of texts and images."""
    typed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": typed}]
