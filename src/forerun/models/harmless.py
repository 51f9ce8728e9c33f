"""What a file may hold that the forward pass does not read. Anything else stops the load.

Names are shell-style patterns, and keys are given without the architecture's prefix.
"""

from collections.abc import Mapping

HARMLESS_KEYS = (
    # Sizes and layouts that the tensors bear out.
    "vocab_size",
    "*feed_forward_length",
    "expert_shared_count",
    "attention.value_length",
    "attention.value_length_swa",
    "attention.recurrent_layers",
    "full_attention_interval",
    # Converters write whichever epsilons a config has, though a model has one kind of norm.
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    # Notes on how the file was made. Ollama moves such keys under the architecture's name when it rewrites a file.
    "tensor_data_layout",
    "rope.scaling.finetuned",
    "ssm.v_head_reordered",
    "split.*",
    "quantize.*",
    "mradermacher.*",
    # Pooling follows the forward pass, and a request says whether to normalise.
    "pooling_type",
    "classifier.output_labels",
    "normalize_embeddings",
    # All parts of a position are equal in text.
    "rope.dimension_sections",
    "rope.mrope_*",
    "mrope_sections",
    # Of the encoders that Ollama bundles.
    "vision.*",
    "audio.*",
    "mm.*",
    "image_token_id",
    "vision_*_token_id",
)

# The values that say what the forward pass does anyway.
NEUTRAL_KEYS: Mapping[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.rope_pattern": (True,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "classifier_free_guidance": (False,),
    "embedding_length_per_layer_input": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "norm_top_k_prob": (True,),
    "hidden_activation": ("silu", "swish", "swiglu"),
    "leading_dense_block_count": (0,),
    "moe_every_n_layers": (0,),
    "n_deepstack_layers": (0,),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.section_order": ("tyxz",),
}

HARMLESS_TENSORS = (
    "*.input_scale",  # for engines that round activations to 4 or 8-bit floats; llama.cpp does not apply it either
    "blk.*.attn_[kv].[kv]_scale",  # for a KV cache of 8-bit floats
    "cls.output.*",  # a decoder's head for ranking, which is refused when it is asked for
    "blk.*.attn_rot_embd*",  # rope's frequencies, which follow from the keys
)

# Ollama's encoders and token predictors. Users hear of these, since they may expect them to work.
BUNDLED_TENSORS = ("v.*", "a.*", "mm.*", "mtp.*", "model.vision_tower.*", "model.embed_vision.*")

# Whole keys, outside the architecture's name, that change the arithmetic.
UNSUPPORTED_KEYS = ("prism.hadamard.*",)
