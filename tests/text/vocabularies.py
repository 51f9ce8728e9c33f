"""Writes small vocabulary-only GGUF files."""

import itertools
import json

import gguf
import tokenizers
from gguf.vocab import bytes_to_unicode

LETTERS = [letter for _, letter in sorted(bytes_to_unicode().items())]
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def reference_encoder(path):
    """What the installed `tokenizers` makes of a tokenizer.json, as a function from a text to its ids."""
    description = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return lambda text: tokenizer.encode(text).ids


def write_vocabulary(
    path, tokens, *, architecture="llama", control=(), user_defined=(), metadata=None, **tokenizer_keys
):
    """`tokenizer_keys` go under `tokenizer.ggml.`; one that is None is left out."""
    tokens = [*tokens, *control, *user_defined]
    types = [1] * (len(tokens) - len(control) - len(user_defined)) + [3] * len(control) + [4] * len(user_defined)
    keys = {"tokens": tokens, "token_type": types, **tokenizer_keys}
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (metadata or {})).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def bpe(merges=("a b", "Ġ a", "Ġ Ġ"), without="", extra=(), control=CONTROLS, **keys):
    """Arguments for `write_vocabulary`: the bytes, the merged tokens, `extra`, then `control` (BOS, EOS, ...)."""
    tokens = [token for token in (*LETTERS, *(merge.replace(" ", "") for merge in merges)) if token not in without]
    tokens = [*dict.fromkeys(tokens), *extra]
    ids = {"bos_token_id": len(tokens), "eos_token_id": len(tokens) + 1}
    return {"tokens": tokens, "control": control, "model": "gpt2", "pre": "gpt-2", "merges": list(merges)} | ids | keys


def all_pairs(text):
    """Merges for every pair of the bytes of `text`, so that any change in where words are cut changes the ids."""
    letters = [LETTERS[byte] for byte in sorted(set(text.encode()))]
    return [" ".join(pair) for pair in itertools.product(letters, repeat=2)]


def spm(pieces=("▁", "▁a", "ab", "▁▁"), **keys):
    """Arguments for `write_vocabulary`. Earlier pieces score higher."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    scores = [-float(index) for index in range(len(tokens))]
    return {"tokens": tokens, "token_type": types, "scores": scores, "model": "llama"} | keys
