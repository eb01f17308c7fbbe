"""Whatever is done to a file, reading it gives valid data or a ValueError of one line."""

import collections
import functools
import json
import random
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import mxjax as mx
from mxjax import checkpoint
from mxjax._src.sources import INDEX, pinned
from tests.checkpoint import fixtures
from tests.checkpoint.damage import damaged_bytes, damaged_json
from tests.support import normal, quick_if

X = normal(3, 4)


def numpy_file(name, save):
    save(name)
    return name, name


def folder(layout, file):
    tensors, config, _ = fixtures.example(layout)
    fixtures.write(tensors, config)
    return "model", f"model/{file}"


def mixed(file):
    tensors = fixtures.example("modelopt nvfp4")[0] | fixtures.stacked_experts("nvfp4")[0]
    tensors |= {"q.weight": X.astype(fixtures.F8), "q.weight_scale": np.float32([2])}
    layers = {"proj": {"quant_algo": "NVFP4", "group_size": 16}, "q": {"quant_algo": "FP8"}}
    settings = fixtures.modelopt("MIXED_PRECISION", quantized_layers=layers)
    fixtures.write(tensors)
    Path("model/hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    Path("model", INDEX).write_text(json.dumps(index))
    return "model", f"model/{file}"


def deepseek(file):
    tensors = fixtures.fp8_tiles((5, 9), (2, 4))[0]
    tensors |= {f"expert.{name}": x for name, x in fixtures.fp4_expert()[0].items()}
    fixtures.write(tensors, fixtures.deepseek((2, 4)), expert_dtype="fp4")
    return "model", f"model/{file}"


def open_formats():
    formats = {
        "a.weight": mx.Format(mx.Element.codebook([-1, 0, 0.3]), (2, 8), "bfloat16"),
        "b.weight": mx.Format("e2m1", (2, 32)),
    }
    checkpoint.save("model", {name: mx.quantize(normal(3, 32), f) for name, f in formats.items()})
    return "model", "model/model.safetensors"


def version_1():
    shutil.copytree(Path(__file__).with_name("version-1"), "model")
    return "model", "model/model.safetensors"


def in_json(data, rng):
    return json.dumps(damaged_json(json.loads(data), rng)).encode()


def in_header(data, rng, notes=False):
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    if notes:
        header["__metadata__"]["mxjax"] = in_json(header["__metadata__"]["mxjax"], rng).decode()
    text = json.dumps(header if notes else damaged_json(header, rng)).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + size :]


def in_a_part(data, rng):
    """A sound file, in which one tensor is gone or has another shape or type."""
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    entry = header[name := rng.choice(sorted(header.keys() - {"__metadata__"}))]
    shape = entry["shape"]
    match rng.randrange(3):
        case 0:
            header[name + "_"] = header.pop(name)
        case 1:
            entry["shape"] = rng.choice([shape[::-1], [1, *shape], [*shape, 1], shape[1:]])
        case 2:
            entry["dtype"] = rng.choice(["U8", "I8", "F8_E4M3", "F8_E8M0", "U32", "I32", "F32"])
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + size :]


CASES = {
    "npy": (lambda: numpy_file("x.npy", lambda p: np.save(p, X)), damaged_bytes),
    "npz": (lambda: numpy_file("x.npz", lambda p: np.savez(p, a=X, b=X.T)), damaged_bytes),
    "zipped": (lambda: numpy_file("x.npz", lambda p: np.savez_compressed(p, a=X)), damaged_bytes),
    "bytes": (lambda: mixed("model.safetensors"), damaged_bytes),
    "header": (lambda: mixed("model.safetensors"), in_header),
    "parts": (lambda: mixed("model.safetensors"), in_a_part),
    "own bytes": (version_1, damaged_bytes),
    "own parts": (version_1, in_a_part),
    "own notes": (version_1, functools.partial(in_header, notes=True)),
    "open parts": (open_formats, in_a_part),
    "open notes": (open_formats, functools.partial(in_header, notes=True)),
    "deepseek parts": (lambda: deepseek("model.safetensors"), in_a_part),
    "deepseek config": (lambda: deepseek("config.json"), in_json),
    "index": (lambda: mixed(INDEX), in_json),
    "index bytes": (lambda: mixed(INDEX), damaged_bytes),
    "hf_quant_config": (lambda: mixed("hf_quant_config.json"), in_json),
    "config bytes": (lambda: folder("quark mxfp4", "config.json"), damaged_bytes),
} | {
    f"config of {layout}": (functools.partial(folder, layout, "config.json"), in_json)
    for layout in ("compressed nvfp4", "modelopt nvfp4", "quark e2m3")
}


def outcome(source):
    try:
        loaded = checkpoint.load(source)
        tensors = dict(loaded)
    except ValueError as error:
        assert len(str(error).splitlines()) == 1 and str(error).endswith(".")
        return "refused"
    for name, x in tensors.items():
        assert x.shape == loaded.shapes[name]
        if isinstance(x, mx.MXArray):
            assert jax.eval_shape(mx.dequantize, x).shape == x.shape
    return "read"


@pytest.fixture(autouse=True)
def without_waiting(monkeypatch):
    monkeypatch.setattr(pinned, "TICK", 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [quick_if(count < 100, count) for count in (60, 1000)])
@pytest.mark.parametrize("case", CASES)
def test_seeded_damage(case, count):
    make, damage = CASES[case]
    source, file = make()
    assert outcome(source) == "read"
    data, outcomes = Path(file).read_bytes(), collections.Counter()
    for seed in range(count):
        Path(file).write_bytes(damage(data, random.Random(seed)))
        outcomes[outcome(source)] += 1
    assert outcomes["refused"] > count // 10


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-1.0, 0.0, ", "0.0, -1.0, ", "rising order"),
        ("-1.0, 0.0, ", "-1e99, 0 , ", "codebook needs"),
        (r'"tile_rows\": 2', r'"tile_rows\":-2', "tiles of -2 rows"),
        ('"U16"', '"F16"', "other types"),
    ],
)
def test_notes_that_would_change_the_values(old, new, message):
    file = Path(open_formats()[1])
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(ValueError, match=message):
        checkpoint.load("model")


def test_claims_of_size_are_checked_before_memory_is_taken():
    with open("shape.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 28,)}
        np.lib.format.write_array_header_1_0(file, header)
    Path("header.npy").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{}")
    with zipfile.ZipFile("size.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("shape.npy")
        archive.getinfo("shape.npy").file_size += 4 << 28
    save_file({"x": X}, "x.safetensors")
    Path("x.safetensors").write_bytes(b"\xff\xff\xff\x7f" + Path("x.safetensors").read_bytes()[4:])
    tracemalloc.start()
    outcomes = {outcome(name) for name in ("shape.npy", "header.npy", "size.npz", "x.safetensors")}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcomes == {"refused"} and peak < 1 << 20
