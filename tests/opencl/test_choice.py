"""The options, what is said about them, and what goes wrong."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from forerun import LLM, ForerunError
from forerun.formats.gguf import GGUFFile
from tests.checkpoints import TEXT
from tests.edited_models import edited
from tests.opencl.test_models import assert_close
from tests.random_weights import random_weights

RUN = "-p", "Hello", "-n", 2, "-no-cnv"


def test_stderr_says_what_was_chosen(forerun, tiny, device):
    assert forerun("run", "--list-devices").stdout.startswith(f"opencl:0 {device.name} (")
    for flags, count in ((), 3), (("-ngl", 2), 2), (("-ngl", "all"), 3), (("-ngl", 99), 3), (("-ngl", 0), 0):
        done = forerun("run", "-m", tiny(), *RUN, "--device", "OpenCL:0", *flags)
        assert (done.returncode, done.stderr.splitlines()[0]) == (0, f"opencl:0 {device.name}, {count}/3 layers")


@pytest.mark.parametrize(("is_cpu", "said"), [(True, "all layers stay on the CPU"), (False, "3/3 layers")])
def test_layers_without_a_device_look_for_a_gpu(forerun, tiny, device, monkeypatch, is_cpu, said):
    monkeypatch.setattr(device, "is_cpu", is_cpu)
    monkeypatch.setattr(device, "memory", 1 << 28)
    assert said in forerun("run", "-m", tiny(), *RUN, "-ngl", 99).stderr


def test_a_layer_with_a_type_that_the_device_lacks_stays_on_the_cpu(tiny, tmp_path, caplog):
    model, random = tiny(weights="F32", num_hidden_layers=4), np.random.default_rng(0)
    for name, said in ("blk.1.attn_v", "layer 1 stays"), ("output", "the head stays"), ("token_embd", "layer 0 stays"):
        weights = random_weights(Type.IQ4_NL, 32 if "blk" in name else 320, 64, random), Type.IQ4_NL
        path = edited(model, tmp_path / name, tensors={f"{name}.weight": weights})
        llm = LLM(path, device="opencl")
        assert f"{said} on the CPU: the device has no kernel for IQ4_NL weights" in caplog.text
        assert llm._runtime.backend.description.endswith("4/5 layers")
        assert_close(llm.logits(range(3, 40)), LLM(path).logits(range(3, 40)), 0.02)


def test_too_little_memory_names_a_count_that_fits(tiny, device, monkeypatch, caplog):
    model, options = tiny(num_hidden_layers=8), {"device": "opencl", "n_ubatch": 16}
    monkeypatch.setattr(device, "memory", 3 << 20)
    with pytest.raises(ForerunError, match=r"9 layers need .* has room for 3 MiB: try -ngl [2-8],") as caught:
        LLM(model, n_gpu_layers=99, **options)
    fitting = int(re.search(r"-ngl (\d)", str(caught.value))[1])
    with pytest.raises(ForerunError, match=f"try -ngl {fitting}"):
        LLM(model, n_gpu_layers=fitting + 1, **options)
    assert (
        LLM(model, **options).logits([5]).tobytes() == LLM(model, n_gpu_layers=fitting, **options).logits([5]).tobytes()
    )
    assert f"so only {fitting} go there" in caplog.text


def test_mistakes_get_one_line(forerun, tiny, device, monkeypatch):
    monkeypatch.setattr(device, "_programs", {})
    monkeypatch.setattr("forerun.backends.opencl.device._text", lambda name: "this is not C")
    for flags, cause in [
        (("--device", "opencl:1"), f"there is no device opencl:1; choose from {device}"),
        (("--device", "CUDA0"), "must be none, opencl or opencl:N"),
        (("-ngl", "many"), "must be a number of layers"),
        (("--device", "opencl"), "update its driver, or use --device none"),
    ]:
        done = forerun("run", "-m", tiny(), *RUN, *flags)
        assert done.returncode
        assert cause in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("refused", ["Context", "CommandQueue"])
def test_a_device_that_cannot_be_opened_gets_one_line(tiny, device, monkeypatch, refused):
    import pyopencl as cl

    def refuse(*_, **__):
        raise cl.RuntimeError("OUT_OF_RESOURCES")

    assert device.context
    monkeypatch.delitem(vars(device), "context")
    monkeypatch.setattr(cl, refused, refuse)
    with pytest.raises(ForerunError, match=r"cannot be opened \(OUT_OF_RESOURCES\).* --device none"):
        LLM(tiny(), device="opencl")


def test_a_large_buffer_is_claimed_in_pieces(device, monkeypatch):
    import pyopencl as cl

    from forerun.backends.opencl import launches

    pieces = []
    monkeypatch.setattr(launches.Memory, "buffer", None)
    monkeypatch.setattr(cl, "enqueue_fill_buffer", lambda *given: pieces.append(given[3:]))
    launches.Memory(device, (2 << 30) + 64).claim(None)
    assert pieces == [(0, 1 << 30), (1 << 30, 1 << 30), (2 << 30, 64)]


def test_an_encoder_takes_only_the_pages_that_a_step_can_use(encoder):
    llm = LLM(encoder("bert"), device="opencl")
    assert llm._runtime.backend.layout.groups[0].page_count <= max(512, llm.n_ctx)


def test_without_a_driver_or_the_extra(tiny, tmp_path):
    def run(setup, *flags, **environment):
        program = f"import sys; {setup}; from forerun.cli import main; sys.exit(main())"
        command = map(str, [sys.executable, "-c", program, "run", "-m", tiny(), *RUN, *flags])
        return subprocess.run(list(command), env=os.environ | environment, capture_output=True, text=True)

    hidden = "sys.modules['pyopencl'] = None"
    assert run(hidden, "-ngl", 99).returncode == 0
    assert 'pip install "forerun[opencl]"' in run(hidden, "--device", "opencl").stderr
    done = run("pass", "--device", "opencl", OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="")
    assert re.fullmatch("forerun: error: no OpenCL driver was found: install .*\n", done.stderr)


def test_bench_gives_the_share_of_the_devices_bandwidth(forerun, tiny, monkeypatch):
    monkeypatch.setattr("forerun.backends.opencl.probes._BYTES", 1 << 20)
    flags = "--device opencl -ngl 2 -p 0 -n 2 --rows 0 -r 1 --profile --json"
    (record,) = json.loads(forerun("bench", "-m", tiny(), *flags.split()).stdout)
    assert record["backends"].startswith("opencl:0")
    assert record["read_share"] > 0
    assert {"attention", "attention, on the CPU", "output"} <= set(record["profile"])


def test_imatrix_sees_the_devices_products(forerun, tiny, tmp_path):
    (tmp_path / "text").write_text(TEXT * 4)
    for name in "none", "opencl":
        flags = "-f", tmp_path / "text", "-c", 64, "-o", tmp_path / f"{name}.gguf", "--device", name, "-ngl", 2
        assert forerun("imatrix", "-m", tiny(weights="F32"), *flags).returncode == 0
    ours, expected = (GGUFFile(tmp_path / f"{name}.gguf").tensors for name in ("opencl", "none"))
    for name, tensor in expected.items():
        assert_close(ours[name].to_float(), tensor.to_float(), 1e-2)


def test_perplexity_is_the_cpus(forerun, smollm, shared_data, tuned, monkeypatch, tmp_path):
    monkeypatch.setattr("forerun.backends.opencl.device.devices", lambda: [tuned("CPU")])
    assert forerun("quantize", "--allow-requantize", smollm, tmp_path / "model.gguf", "Q4_K_M").returncode == 0
    flags = "-m", tmp_path / "model.gguf", "-f", shared_data / "wikitext-2" / "test.txt", "-c", 256, "--chunks", 2
    ours, expected = (
        json.loads(forerun("perplexity", *flags, "--json", "-dev", name).stdout) for name in ("opencl", "none")
    )
    assert ours["perplexity"] == pytest.approx(expected["perplexity"], rel=0.01)
