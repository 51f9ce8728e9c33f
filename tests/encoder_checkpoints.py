"""Tiny random checkpoints of the BERT family and of T5."""

import json
import string

import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.checkpoints import TEXT, randomize

WORDS = sorted(set(TEXT.lower().replace(",", "").replace(".", "").split()) - {"a"})
BERT = {"vocab_size": 160, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
DISTIL = {"vocab_size": 160, "dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 2}
T5 = {"vocab_size": 160, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 2, "num_heads": 3}
T5 |= {"num_decoder_layers": 3, "decoder_start_token_id": 0}
# Each family's model type, the kind of its head, and its settings.
FAMILIES = {
    "bert": ("bert", "", BERT),
    "bert-masked": ("bert", "ForMaskedLM", BERT),
    "bert-ranker": ("bert", "ForSequenceClassification", BERT | {"num_labels": 1}),
    "distilbert": ("distilbert", "", DISTIL),
    "distilbert-ranker": ("distilbert", "ForSequenceClassification", DISTIL),
    "xlm-roberta": ("xlm-roberta", "", BERT | {"max_position_embeddings": 514, "type_vocab_size": 1}),
    "xlm-roberta-ranker": ("xlm-roberta", "ForSequenceClassification", BERT | {"type_vocab_size": 1, "num_labels": 1}),
    "nomic": ("nomic_bert", "", BERT),
    "t5": ("t5", "ForSeq2SeqLM", T5),
    "flan-t5": ("t5", "ForSeq2SeqLM", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}


def make_encoder(folder, family):
    """Saves a checkpoint, and returns its model and its tokenizer."""
    kind, head, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = randomize(getattr(transformers, f"AutoModel{head}").from_config(config))
    for name, parameter in model.named_parameters():
        if name.endswith(".q.weight"):  # T5 does not scale its scores
            parameter.data /= 5
    model.save_pretrained(folder)
    tokenizer = _unigram(kind) if kind in ("t5", "xlm-roberta") else _wordpiece()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return model.eval(), tokenizer


def _wordpiece():
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = [*string.ascii_lowercase, *".,!?", *(f"##{letter}" for letter in string.ascii_lowercase)]
    ids = {piece: at for at, piece in enumerate([*specials, *letters, *WORDS])}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def _unigram(kind):
    specials = ["<pad>", "</s>", "<unk>"] if kind == "t5" else ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*string.ascii_letters, *"▁.,!?", *(f"▁{word}" for word in WORDS)]
    scored = [(piece, 0.0) for piece in specials] + [(piece, -3 - at / 64) for at, piece in enumerate(pieces)]
    tokenizer = Tokenizer(models.Unigram(scored, specials.index("<unk>")))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    closed = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    tokenizer.post_processor = closed if kind == "t5" else processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(specials)
    return tokenizer
