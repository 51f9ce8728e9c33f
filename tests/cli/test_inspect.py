import json

import gguf
import numpy as np
import pytest


@pytest.fixture
def model(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_array("numbers", list(range(9)))
    writer.add_float32("odd", float("nan"))
    writer.add_string("key\x1b[2J", "value\x1b]0;title\a\x9b")
    writer.add_tensor("weight\n", np.zeros((2, 8), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_keys_and_tensors_are_listed(forerun, model):
    lines = forerun("inspect", model).stdout.splitlines()
    assert "      4: STRING     |        1 | general.architecture = 'llama'" in lines
    assert "      5: [INT32]    |        9 | numbers = [0, 1, 2, 3, 4, 5, ...]" in lines
    assert lines[-1] == r"      1:         16 |     8,     2,     1,     1 | F16     | 'weight\n'"
    assert forerun("inspect", "-m", model, "--no-tensors").stdout.splitlines() == lines[:-2]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_control_characters_stay_inert(forerun, model, options):
    output = forerun("inspect", model, *options).stdout
    assert "title" in output
    assert output.replace("\n", "").isprintable()


def test_json_holds_arrays_only_on_request(forerun, model):
    report = json.loads(forerun("inspect", model, "--json").stdout, parse_constant=pytest.fail)
    assert report["metadata"]["numbers"] == {"index": 4, "type": "ARRAY", "array_types": ["INT32"], "length": 9}
    assert report["tensors"] == {"weight\n": {"index": 0, "shape": [8, 2], "type": "F16"}}
    assert json.loads(forerun("inspect", model, "--json-array").stdout)["metadata"]["numbers"]["value"] == [*range(9)]


def test_a_cut_file_gets_one_line(forerun, model):
    model.write_bytes(model.read_bytes()[:-8])
    result = forerun("inspect", model)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "cut short" in result.stderr
