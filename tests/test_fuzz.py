from fuzz.seeds import seeds
from fuzz.targets import TARGETS


def test_every_target_accepts_its_seeds(tiny, tmp_path):
    found = list(seeds(tmp_path, {family: tiny(family) for family in ("llama", "qwen35", "gemma3")}))
    assert {target for target, _ in found} == TARGETS.keys()
    for target, data in found:
        TARGETS[target](data, tmp_path)
