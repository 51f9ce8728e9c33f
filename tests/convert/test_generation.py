import pytest


def sampling(file):
    prefix = "general.sampling."
    return {
        key.removeprefix(prefix): (value, file.value_types[key])
        for key, value in file.metadata.items()
        if key.startswith(prefix)
    }


def test_the_publishers_settings_get_llama_cpps_keys_and_types(llama):
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.75, "min_p": None, "repetition_penalty": 1.5}
    llama.edit("generation_config.json", **settings, suppress_tokens=[7, 9])
    file = llama.convert()
    assert sampling(file) == {
        "temp": (1, "FLOAT32"),
        "top_k": (20, "INT32"),
        "top_p": (0.75, "FLOAT32"),
        "penalty_repeat": (1.5, "FLOAT32"),
    }
    assert file.metadata["tokenizer.ggml.suppress_tokens"].tolist() == [7, 9]
    assert file.value_types["tokenizer.ggml.suppress_tokens"] == "[INT32]"


def test_an_unsound_setting_is_named_and_left_out(llama, caplog):
    llama.edit("generation_config.json", top_p=7, top_k=2**40)
    assert not sampling(llama.convert())
    assert "top_p in generation_config.json must be" in caplog.text


@pytest.mark.parametrize("ids", [5, ["a"], [2**31]])
def test_suppressed_tokens_must_be_ids(llama, ids):
    llama.edit("generation_config.json", suppress_tokens=ids)
    assert "suppress_tokens must list token ids" in llama.refusal()
