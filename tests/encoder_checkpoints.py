"""Tiny random checkpoints of the BERT family, EmbeddingGemma and T5."""

import json
import string

import numpy as np
import transformers
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.checkpoints import TEXT, randomize, save_tokenizer

WORDS = sorted(set(TEXT.lower().replace(",", "").replace(".", "").split()) - {"a"})
BERT = {"vocab_size": 160, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
DISTIL = {"vocab_size": 160, "dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 2}
T5 = {"vocab_size": 160, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 2, "num_heads": 3}
T5 |= {"num_decoder_layers": 3, "decoder_start_token_id": 0}
MODERN = BERT | {"vocab_size": 324, "num_hidden_layers": 4, "local_attention": 70, "max_position_embeddings": 1024}
MODERN |= {"pad_token_id": 0, "bos_token_id": 320, "cls_token_id": 320, "eos_token_id": 321, "sep_token_id": 321}
MODERN |= {"layer_norm_eps": 1e-5}  # the published configs have it, and only llama.cpp's converter reads it
MASKED = {"global_attn_every_n_layers": 2, "decoder_bias": False}  # llama.cpp's converter stops at that bias
UNUSUAL = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True, "norm_eps": 0.01}
UNUSUAL |= {"hidden_activation": "silu", "classifier_activation": "silu", "local_attention": 9}
UNUSUAL |= {"layer_types": ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]}
GEMMA = BERT | {"vocab_size": 320, "num_hidden_layers": 6, "num_key_value_heads": 1, "head_dim": 32}
GEMMA |= {"sliding_window": 70, "query_pre_attn_scalar": 32, "use_bidirectional_attention": True}
GEMMA |= {"max_position_embeddings": 2048}
RANKER = "ForSequenceClassification"
# Each family's model type, the kind of its head, and its settings.
FAMILIES = {
    "bert": ("bert", "", BERT),
    "bert-masked": ("bert", "ForMaskedLM", BERT),
    "bert-ranker": ("bert", RANKER, BERT | {"num_labels": 1}),
    "distilbert": ("distilbert", "", DISTIL),
    "distilbert-ranker": ("distilbert", RANKER, DISTIL),
    "xlm-roberta": ("xlm-roberta", "", BERT | {"max_position_embeddings": 514, "type_vocab_size": 1}),
    "xlm-roberta-ranker": ("xlm-roberta", RANKER, BERT | {"type_vocab_size": 1, "num_labels": 1}),
    "nomic": ("nomic_bert", "", BERT),
    "modern-bert": ("modernbert", "", MODERN),
    "modern-bert-masked": ("modernbert", "ForMaskedLM", MODERN | MASKED),
    "modern-bert-ranker": ("modernbert", RANKER, MODERN | {"num_labels": 1, "classifier_pooling": "mean"}),
    "modern-bert-unusual-ranker": ("modernbert", RANKER, MODERN | UNUSUAL),
    "gemma-embedding": ("gemma3_text", "", GEMMA),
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
    if kind in ("modernbert", "gemma3_text"):
        tokenizer = _byte_level(folder, framed=kind == "modernbert")
    else:
        tokenizer = _unigram(kind) if kind in ("t5", "xlm-roberta") else _wordpiece()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return model.eval(), tokenizer


def add_dense_modules(folder, shapes=((96, 64), (64, 96)), **settings):
    """Saves sentence-transformers' modules for mean pooling and these products, and returns the matrices."""
    rng, paths = np.random.default_rng(0), ["1_Pooling", *(f"{at + 2}_Dense" for at in range(len(shapes)))]
    modules = [{"path": path, "type": f"sentence_transformers.models.{path[2:]}"} for path in paths]
    (folder / "modules.json").write_text(json.dumps(modules))
    for path in paths:
        (folder / path).mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    matrices = [rng.normal(0, 0.1, shape).astype("f4") for shape in shapes]
    for path, matrix in zip(paths[1:], matrices, strict=True):
        usual = {"in_features": matrix.shape[1], "out_features": len(matrix), "bias": False}
        usual["activation_function"] = "torch.nn.modules.linear.Identity"
        (folder / path / "config.json").write_text(json.dumps(usual | settings))
        save_file({"linear.weight": matrix}, folder / path / "model.safetensors")
    return matrices


def _byte_level(folder, framed):
    save_tokenizer(folder, ["[CLS]", "[SEP]"] * framed)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if framed:
        specials = [("[CLS]", 320), ("[SEP]", 321)]
        tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", specials)
    return tokenizer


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
