"""Tiny random checkpoints, saved by transformers as it saves real ones."""

import copy
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.families import CONFIG, collect
from tests.families.classic import GEMMA as GEMMA
from tests.families.classic import HYBRID as HYBRID

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = (
    "Once upon a time there was a little engine that ran along the river, and then the other engines ran after it. "
    "The user asks a question, the assistant gives the answer, and the system says how. Hello there, hello world!"
)
FAMILIES = collect()
# transformers lacks these, so their checkpoints are made from a Llama's. Baichuan's size decides its kind.
REMOTE_CODE = {
    "baichuan": {"num_key_value_heads": 4, "num_hidden_layers": 32},
    "baichuan-13b": {"num_key_value_heads": 4, "num_hidden_layers": 40},
    "refact": {"num_key_value_heads": 1, "intermediate_size": 256},
}
EVERY_FAMILY = [*FAMILIES, *REMOTE_CODE]


def make_checkpoint(folder: Path, family: str, **config_overrides):
    """Saves a seeded model of `family` with its tokenizer, and returns the model, in float32 and ready to run.

    The tokenizer has 320 tokens. A larger `vocab_size` leaves the rest of the embedding unused.
    """
    if family in REMOTE_CODE:
        model = make_checkpoint(folder, "llama", **REMOTE_CODE[family] | config_overrides)
        _respell(folder, family)
        return model
    own = FAMILIES[family]
    settings = {key: value for key, value in (CONFIG | own.settings | config_overrides).items() if value is not None}
    config = transformers.AutoConfig.for_model(own.kind, **copy.deepcopy(settings))
    # The other implementations of attention leave out caps and sinks.
    model = (
        own.build(config)
        if callable(own.build)
        else getattr(transformers, own.build).from_config(config, attn_implementation="eager")
    )
    own.prepare(randomize(model))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model.eval()


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, parameter in *model.named_parameters(), *scalars:
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:  # activations of about unit size make attention sharp enough to depend on position
            parameter.data.copy_(noise * 1.2 / parameter.shape[-1] ** 0.5)
        elif name.endswith("A_log"):  # some heads remember for hundreds of tokens
            parameter.data.copy_(torch.linspace(-6, 0, len(parameter)))
        else:  # a norm's neutral weight is 1 or 0, by family
            parameter.data.copy_(0.3 * noise + (parameter == 1))
    return model


def _respell(folder: Path, family: str) -> None:
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if family == "refact":
        fused = {
            "self_attn.kv": ["self_attn.k_proj", "self_attn.v_proj"],
            "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
        }
        words = {"model.layers": "transformer.h", "model.embed_tokens": "transformer.wte", "model.norm": "ln_f"}
        words |= {"self_attn": "attn", "q_proj": "q", "o_proj": "c_proj", "down_proj": "c_proj"}
        words |= {"input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"}
        config = {
            "n_embd": 64,
            "n_head": 4,
            "n_layer": config["num_hidden_layers"],
            "n_positions": 512,
            "vocab_size": 320,
        }
        config |= {"architectures": ["GPTRefactForCausalLM"], "layer_norm_epsilon": 1e-5}
    else:
        fused, words = {"self_attn.W_pack": [f"self_attn.{part}_proj" for part in "qkv"]}, {}
        config["architectures"] = ["BaichuanForCausalLM"]
    for block in [name.removesuffix("input_layernorm.weight") for name in tensors if "input_layernorm" in name]:
        for name, parts in fused.items():
            tensors[f"{block}{name}.weight"] = np.vstack([tensors.pop(f"{block}{part}.weight") for part in parts])
    for old, new in words.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def save_tokenizer(folder: Path, further=()) -> None:
    """Saves a byte-level BPE tokenizer with GPT-2's splitting, and ChatML's control tokens and template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=CONFIG["vocab_size"],
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_special_tokens(list(further))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
