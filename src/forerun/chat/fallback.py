"""Chooses a chat format for a model whose file has no template."""

import re
from typing import NamedTuple

from forerun.chat.families import template_source
from forerun.text.tokenizer import Tokenizer

# Each family with the token that ends its turns, and others that it needs. The first that fits is taken.
_VOCABULARIES = {
    "gemma4": ("<turn|>", "<|turn>"),
    "gemma3": ("<end_of_turn>", "<start_of_turn>"),
    "gpt-oss": ("<|return|>", "<|call|>", "<|channel|>"),
    "phi4": ("<|im_end|>", "<|im_start|>", "<|im_sep|>"),
    "chatml": ("<|im_end|>", "<|im_start|>"),
    "llama3": ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    "phi3": ("<|end|>", "<|user|>", "<|assistant|>"),
    "mistral-v7-tekken": ("[/INST]", "[SYSTEM_PROMPT]", "[ARGS]"),  # its replies end as any text does
}
_TUNED = {"it", "instruct", "chat"}
_UNTUNED = {"base", "pt"}


class Fallback(NamedTuple):
    name: str
    source: str
    converses: bool  # whether the model is known to have been tuned for chat


def fallback_for(tokenizer: Tokenizer) -> Fallback:
    """A base model has the vocabulary of its tuned sibling, so that tells the format and no more."""
    fitting = [
        name
        for name, spellings in _VOCABULARIES.items()
        if all(tokenizer.ids.get(spelling) in tokenizer.control for spelling in spellings)
    ]
    if not fitting:
        return Fallback("ChatML", template_source("chatml"), converses=False)
    stated = [name for name in fitting if tokenizer.ids[_VOCABULARIES[name][0]] in tokenizer.stated_ends]
    name, file = (stated + fitting)[0], tokenizer.file
    titles = " ".join(file.get(f"general.{key}", str, "") for key in ("name", "finetune"))
    words = set(re.findall("[a-z]+", titles.lower()))
    # Ollama's first Gemma 3 files say neither. Only its converter writes this key, and it offers no base Gemma 3.
    of_ollama = name == "gemma3" and "tokenizer.ggml.add_padding_token" in file.metadata and not words
    ends_turns = stated and name != "chatml"  # some base models end every text with ChatML's token
    converses = bool(words & _TUNED or ((ends_turns or of_ollama) and not words & _UNTUNED))
    source = template_source(name)
    if name == "gemma4" and file.get(f"{file.architecture}.embedding_length_per_layer_input", int, 0):  # E2B and E4B
        source = "{% set small_model = true %}" + source
    return Fallback("ChatML" if name == "chatml" else f"the {name} format", source, converses)
