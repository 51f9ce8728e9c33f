"""The tokenizers of BERT, RoBERTa and T5 checkpoints that have no tokenizer.json."""

import base64
from pathlib import Path
from typing import Any

from forerun.convert.folder import read_text
from forerun.convert.tokenizer_json import TokenizerSpec
from forerun.errors import ModelError

# Many of these checkpoints leave the special tokens to their tokenizer's class.
BERT_SPECIALS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
ROBERTA_SPECIALS = {"unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
T5_SPECIALS = {"unk": "<unk>", "eos": "</s>", "pad": "<pad>"}

_MAX_SENTINELS = 1 << 16


def from_word_list(path: Path, settings: dict[str, Any], specials: dict[str, str]) -> TokenizerSpec:
    """BERT's vocab.txt, a token a line. `specials` spells each kind of special token."""
    ids = {line: index for index, line in enumerate(read_text(path).rstrip("\n").split("\n"))}
    for kind in "unk", "cls", "sep":
        if specials[kind] not in ids:
            raise ModelError(f"{path.name} lacks the {kind} token {specials[kind]!r:.40}")
    spec = TokenizerSpec("WordPiece", {index: text for text, index in ids.items()}, unknown=specials["unk"])
    lowercase = bool(settings.get("do_lower_case", True))
    strip_accents = bool(settings.get("strip_accents", lowercase))
    spec.normalizers = [{"type": "BertNormalizer", "lowercase": lowercase, "strip_accents": strip_accents}]
    spec.pre_tokenizers = [{"type": "BertPreTokenizer"}]
    spec.frame(ids[specials["cls"]], ids[specials["sep"]])
    spec.add_special_tokens(list(specials.values()))
    return spec


def from_t5_pieces(model: Any, settings: dict[str, Any]) -> TokenizerSpec:
    """The sentinels that stand for blanked spans follow the pieces, the last one first."""
    count = settings.get("extra_ids", 100)
    if type(count) is not int or not 0 <= count <= _MAX_SENTINELS:
        raise ModelError(f"tokenizer_config.json: extra_ids must be from 0 to {_MAX_SENTINELS}, not {count!r:.40}")
    spec = _unigram(model, [], [f"<extra_id_{number}>" for number in reversed(range(count))])
    if (eos := spec.ids.get("</s>")) is None:
        raise ModelError("spiece.model lacks T5's end token </s>")
    spec.single, spec.pair = [None, eos], [None, eos, None, eos]
    return spec


def from_xlm_roberta_pieces(model: Any) -> TokenizerSpec:
    """The model was trained with four special tokens in place of the file's three, so every other id is one higher."""
    if [piece.piece for piece in model.pieces[:3]] != ["<unk>", "<s>", "</s>"]:
        raise ModelError("sentencepiece.bpe.model does not start with XLM-RoBERTa's <unk>, <s> and </s>")
    spec = _unigram(model, ["<s>", "<pad>", "</s>", "<unk>"], ["<mask>"])
    frame_as_roberta(spec)
    return spec


def frame_as_roberta(spec: TokenizerSpec) -> None:
    if "<s>" not in spec.ids or "</s>" not in spec.ids:
        raise ModelError("the vocabulary lacks RoBERTa's <s> or </s>")
    spec.frame(spec.ids["<s>"], spec.ids["</s>"], doubled=True)


def _unigram(model: Any, first: list[str], last: list[str]) -> TokenizerSpec:
    """A SentencePiece model between special tokens, which replace any pieces of the same spelling."""
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise ModelError("the checkpoint has no tokenizer.json, and its SentencePiece model is not a Unigram one")
    placed = {*first, *last}
    pieces = [(piece.piece, piece.score) for piece in model.pieces if piece.piece not in placed]
    scored = [*((text, 0.0) for text in first), *pieces, *((text, 0.0) for text in last)]
    spec = TokenizerSpec("Unigram", dict(enumerate(text for text, _ in scored)), [score for _, score in scored])
    spec.unknown = next((piece.piece for piece in model.pieces if piece.type == piece.UNKNOWN), None)
    if spec.unknown is None:
        raise ModelError("the SentencePiece model has no unknown token")
    rules = model.normalizer_spec
    if rules.precompiled_charsmap:
        charsmap = base64.b64encode(rules.precompiled_charsmap)
        spec.normalizers = [{"type": "Precompiled", "precompiled_charsmap": charsmap}]
    scheme = "always" if rules.add_dummy_prefix else "never"
    spec.pre_tokenizers = [{"type": "WhitespaceSplit"}] * rules.remove_extra_whitespaces
    spec.pre_tokenizers.append({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme})
    controls = [piece.piece for piece in model.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    spec.add_special_tokens([*first, *controls, *last])
    return spec
