import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.errors import ModelError
from forerun.quantize.importance import Importance
from forerun.quantize.importance_files import read_importance, write_importance

SHAPES = {"dense": (5, 4), "experts": (3, 5, 4)}
ROWS = np.float32([[1, 2, 3, 4], [3, 0, 1, 0], [2, 2, 0, 6]])
MEANS = {"dense": [[14 / 3, 8 / 3, 10 / 3, 52 / 3]], "experts": [[9, 0, 1, 0], [1, 1, 1, 1], [2.5, 4, 4.5, 26]]}


def observed():
    importance = Importance(2, 2, ["text"])
    importance.observe("dense", SHAPES["dense"], ROWS, None)
    importance.observe("experts", SHAPES["experts"], ROWS, np.array([2, 0, 2]))
    return importance


@pytest.mark.parametrize("dat", [False, True])
def test_a_file_gives_back_the_mean_squares(tmp_path, dat):
    write_importance(observed(), tmp_path / "file", dat=dat)
    importance = read_importance(tmp_path / "file")
    assert (importance.chunks, importance.datasets) == (2, ["text"])
    for name, means in importance.for_model(SHAPES).items():
        np.testing.assert_allclose(means, MEANS[name], rtol=1e-6)


def test_the_old_format_merges_with_counts_for_each_expert(tmp_path):
    write_importance(observed(), tmp_path / "file", dat=True)
    importance = read_importance(tmp_path / "file", chunk_size=2)
    importance.merge(observed())
    assert importance.tensors["experts"].counts.tolist() == [3, 2, 4]
    np.testing.assert_allclose(importance.for_model(SHAPES)["experts"], MEANS["experts"], rtol=1e-6)


@pytest.mark.parametrize("shapes", [{"dense": (5, 8)}, {"experts": (2, 5, 6)}, {"experts": (5, 12)}, {"other": (5, 4)}])
def test_a_matrix_of_another_model_is_refused(shapes):
    with pytest.raises(ModelError, match="of another model"):
        observed().for_model(shapes)


def test_matrices_of_different_models_do_not_merge():
    other = Importance(2)
    other.observe("dense", (5, 2), ROWS[:, :2], None)
    with pytest.raises(ModelError, match="disagree about dense"):
        other.merge(observed())


@pytest.mark.parametrize("dat", [False, True])
@given(place=st.floats(0, 1, exclude_max=True), damage=st.binary(max_size=4))
def test_damage_is_refused_or_leaves_usable_numbers(tmp_path_factory, dat, place, damage):
    path = tmp_path_factory.getbasetemp() / "damaged-imatrix"
    write_importance(observed(), path, dat=dat)
    data = path.read_bytes()
    at = int(place * len(data))
    path.write_bytes(data[:at] + (damage and damage + data[at + len(damage) :]))
    try:
        usable = all(np.isfinite(m).all() and (m >= 0).all() for m in read_importance(path).for_model(SHAPES).values())
    except ModelError as error:
        usable = "\n" not in str(error)
    assert usable


def test_a_chunk_size_of_zero_counts_as_unknown(tmp_path):
    importance = observed()
    importance.chunk_size = 0
    write_importance(importance, tmp_path / "file")
    write_importance(read_importance(tmp_path / "file"), tmp_path / "file", dat=True)
    np.testing.assert_allclose(read_importance(tmp_path / "file").for_model(SHAPES)["dense"], MEANS["dense"], rtol=1e-6)
