"""A checkpoint's tokenizer, from today's files or from the ones before them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from pydantic import NonNegativeInt, TypeAdapter, ValidationError
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from forerun.convert import encoder_files
from forerun.convert.folder import read_json, read_text, require
from forerun.convert.ranked_tokens import read_tekken, read_tiktoken
from forerun.convert.tokenizer_json import TokenizerSpec, first_error, read_tokenizer_json
from forerun.errors import ModelError
from forerun.text.charsmap import is_valid_charsmap
from forerun.text.pretokenizer import RULES

# vocab.json does not say how words are split, so the name of the tokenizer's class has to.
_RULE_OF_CLASS = {
    "GPT2": "gpt-2",
    "GPTNeoX": "gpt-2",
    "CodeGen": "gpt-2",
    "Qwen2": "qwen2",
    "Qwen3_5": "qwen35",
    "Roberta": "gpt-2",
}
_CLASSES_WITH_NFC = ("GPTNeoX", "Qwen2", "Qwen3_5")


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the special tokens that older checkpoints keep in a file of their own."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    older = read_json(folder / "special_tokens_map.json", optional=True)
    return older | {key: value for key, value in settings.items() if value is not None}


def spelling(entry: object) -> str | None:
    """A token in the settings is a string, or an object with its content."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def load_tokenizer(folder: Path, settings: dict[str, Any], usual_class: str) -> TokenizerSpec | None:
    """None if there is no tokenizer, or only tokenizer.model. `usual_class` is the architecture's tokenizer class."""
    if (path := folder / "tokenizer.json").exists():
        return read_tokenizer_json(path)
    if (folder / "tokenizer.model").exists():
        return None
    if (folder / "vocab.json").exists():
        return _from_merges(folder, settings, usual_class)
    if (path := folder / "tekken.json").exists():
        return read_tekken(path)
    if (path := folder / "tiktoken.model").exists():
        return read_tiktoken(path)
    if (path := folder / "vocab.txt").exists():
        return encoder_files.from_word_list(path, settings, _spelled(encoder_files.BERT_SPECIALS, settings))
    if (path := folder / "spiece.model").exists():
        return encoder_files.from_t5_pieces(read_sentencepiece(path), settings)
    if (path := folder / "sentencepiece.bpe.model").exists():
        if usual_class == "Camembert":
            raise ModelError("the checkpoint has no tokenizer.json, which CamemBERT needs for its order of tokens")
        return encoder_files.from_xlm_roberta_pieces(read_sentencepiece(path))
    return None


def with_usual_specials(settings: dict[str, Any], usual_class: str, kind: str | None) -> dict[str, Any]:
    """The settings, and the special tokens that transformers assumes for the family. `kind` is the model's type."""
    if kind == "WordPiece":
        usual = encoder_files.BERT_SPECIALS
    elif usual_class in ("Roberta", "Camembert"):
        usual = encoder_files.ROBERTA_SPECIALS
    else:
        usual = encoder_files.T5_SPECIALS if kind == "Unigram" else {}
    return settings | {f"{name}_token": text for name, text in _spelled(usual, settings).items()}


def read_sentencepiece(path: Path) -> Any:
    require(path)
    model = ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        model.Clear()
    if not model.HasField("normalizer_spec") or not all(isinstance(piece.piece, str) for piece in model.pieces):
        raise ModelError(f"{path.name} is damaged, or is not a SentencePiece model")
    if (charsmap := model.normalizer_spec.precompiled_charsmap) and not is_valid_charsmap(charsmap):
        raise ModelError(f"{path.name} has a damaged precompiled_charsmap")
    return model


def _spelled(usual: dict[str, str], settings: dict[str, Any]) -> dict[str, str]:
    return {kind: spelling(settings.get(f"{kind}_token")) or text for kind, text in usual.items()}


def _from_merges(folder: Path, settings: dict[str, Any], usual_class: str) -> TokenizerSpec:
    try:
        ids = TypeAdapter(dict[str, NonNegativeInt]).validate_json(read_text(folder / "vocab.json"))
        spec = TokenizerSpec("BPE", {index: text for text, index in ids.items()})
        spec.merges = list(_merges(folder / "merges.txt"))
        spec.check_merges()
    except ValueError as error:
        cause = first_error(error) if isinstance(error, ValidationError) else error
        raise ModelError(f"vocab.json and merges.txt are not a valid tokenizer: {cause}") from None

    kind = settings.get("tokenizer_class") or usual_class
    family = str(kind).removesuffix("Fast").removesuffix("Tokenizer")
    rule = _RULE_OF_CLASS.get(family)
    if rule is None:
        raise ModelError(f"the checkpoint has no tokenizer.json, and forerun does not know how a {kind} splits words")
    spec.normalizers = [{"type": "NFC"}] * (family in _CLASSES_WITH_NFC)
    splits = [{"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"} for regex in RULES[rule].patterns]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": bool(settings.get("add_prefix_space")), "use_regex": False}
    spec.pre_tokenizers = [*splits, to_bytes]

    if family == "Roberta":
        encoder_files.frame_as_roberta(spec)
        settings = with_usual_specials(settings, family, None)
    further = settings.get("additional_special_tokens")
    named = [value for key, value in settings.items() if key.endswith("_token")]
    specials = map(spelling, [*named, *(further if isinstance(further, list) else ()), "<|endoftext|>"])
    spec.add_special_tokens(list(filter(None, specials)))
    return spec


def _merges(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if len(pair := line.split()) == 2 and not line.startswith("#version"):
            yield pair[0], pair[1]
        elif pair and not line.startswith("#version"):
            raise ModelError(f"line {number} of {path.name} is not two tokens: {line!r:.40}")
