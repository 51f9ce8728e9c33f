"""Tiny random checkpoints, saved by transformers as it saves real ones."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

FAMILIES = ("llama", "qwen2", "qwen3")
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = (
    "Once upon a time there was a little engine that ran along the river, and then the other engines ran after it. "
    "The user asks a question, the assistant gives the answer, and the system says how. Hello there, hello world!"
)
CONFIG = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_checkpoint(folder: Path, family: str, **config_overrides):
    """Saves a seeded model of `family` with its tokenizer, and returns the model, in float32 and ready to run.

    The tokenizer has 320 tokens. A larger `vocab_size` leaves the rest of the embedding unused.
    """
    # Qwen3's heads are wider than hidden_size / heads, as in its real models.
    settings = CONFIG | ({"head_dim": 32} if family == "qwen3" else {}) | config_overrides
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 2:  # activations of about unit size make attention sharp enough to depend on position
            parameter.data.copy_(noise * 1.2 / parameter.shape[1] ** 0.5)
        else:
            parameter.data.copy_(0.3 * noise + name.endswith("norm.weight"))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model.eval()


def save_tokenizer(folder: Path) -> None:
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
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
