"""Muse Glimmer, whose only head is in its multimodal class."""

from tests.families import CONFIG, WINDOW, Family

TEXT = CONFIG | WINDOW | {"num_hidden_layers": 3, "head_dim": 32}
TEXT |= {"final_logit_softcapping": 3.0, "output_multiplier": 0.6}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FIVE_LAYERS = {"num_hidden_layers": 5, "qk_scale_factor": 2.0, "attention_bias": True}
FAMILIES = {
    "muse-glimmer": Family(
        "muse_glimmer",
        dict.fromkeys(CONFIG)
        | {"text_config": TEXT, "vision_config": VISION, "out_hidden_size": 64, "projector_hidden_size": 16},
        variants={"a full layer first": {"text_config": TEXT | FIVE_LAYERS}},
        newer=True,
        build="AutoModelForImageTextToText",
    )
}
