"""What Granite, OLMo and Mistral 3 have beyond their arithmetic: shared classes, older configs and Ollama's files."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from forerun import ModelError
from forerun.convert import convert, find_architecture
from forerun.formats.gguf import GGUFFile
from tests.checkpoints import make_checkpoint
from tests.edited_models import edited
from tests.families.llama_like import YARN
from tests.models.test_dialects import VISION, same_logits
from tests.models.test_transformers import TOLERANCE, error, on_cpu


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(("experts", "architecture"), [(0, "granite"), (4, "granitemoe")])
def test_a_granite_4_without_mamba_layers_gets_llama_cpps_name(tiny, experts, architecture):
    config = config_of(tiny("granite4").parent) | {"layer_types": ["attention"] * 2, "num_local_experts": experts}
    assert find_architecture(config)[0] == architecture


def test_olmo_3_in_the_spelling_of_its_published_configs(tmp_path):
    model = make_checkpoint(tmp_path, "olmo3")
    scaling = dict(YARN)
    older = {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config_of(tmp_path) | older))
    assert error(tmp_path, model, [on_cpu]) < TOLERANCE


@pytest.mark.parametrize(("family", "tied"), [("mistral", False), ("ministral3", True)])
def test_mistral_3s_text_model_is_taken_from_its_checkpoint(tmp_path, family, tied):
    model = make_checkpoint(tmp_path, family, tie_word_embeddings=tied)
    text = config_of(tmp_path) | {"architectures": None}
    del text["tie_word_embeddings"]
    whole = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    tensors = {f"language_model.{name}": values for name, values in load_file(tmp_path / "model.safetensors").items()}
    others = dict.fromkeys(["vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight"], np.ones(3, "f4"))
    save_file(tensors | others, tmp_path / "model.safetensors")
    assert error(tmp_path, model, [on_cpu]) < TOLERANCE
    assert GGUFFile(tmp_path / "model.gguf").architecture == "mistral3"

    (tmp_path / "config.json").write_text(json.dumps(whole | {"text_config": text | {"model_type": "mistral4"}}))
    with pytest.raises(ModelError, match="'mistral4' is not supported"):
        convert(tmp_path, tmp_path / "other.gguf")


def test_ollamas_olmo_3(tiny, tmp_path):
    ours = tiny("olmo3", "F32", rope_parameters=None, rope_theta=5e5)
    own = {key: value for key, value in GGUFFile(ours).metadata.items() if key.startswith("olmo2.")}
    keys = dict.fromkeys(own) | {key.replace("olmo2", "olmo3"): value for key, value in own.items()}
    keys |= {"general.architecture": "olmo3", "olmo3.rope.freq_base_swa": None}
    assert same_logits(ours, edited(ours, tmp_path / "theirs.gguf", keys))


def test_ollamas_ministral_3(tiny, tmp_path):
    base = tiny("ministral3", "F32")
    shared = {"rope.scaling.attn_factor": None, "rope.scaling.yarn_beta_fast": None}
    usual = shared | {"rope.scaling.yarn_log_multiplier": 1.0, "rope.scaling.yarn_beta_fast": 2.0}
    keys = shared | {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0, "rope.scaling.beta_fast": 2.0}
    keys |= {"attention.temperature_scale": None, "rope.scaling_beta": 0.4, "rope.scaling.beta_slow": 1.0}
    keys |= {"image_token_index": 10, "spatial_merge_size": 2, "vision.block_count": 1}
    usual, keys = ({f"mistral3.{key}": value for key, value in each.items()} for each in (usual, keys))
    theirs = edited(base, tmp_path / "theirs.gguf", keys | {"tokenizer.ggml.pre": "default"}, VISION)
    assert same_logits(edited(base, tmp_path / "usual.gguf", usual), theirs)
    assert GGUFFile(theirs).metadata["tokenizer.ggml.pre"] == "tekken"
