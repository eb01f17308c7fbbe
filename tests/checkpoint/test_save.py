import json
import resource
import signal
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors
from typer.testing import CliRunner

import mxjax as mx
from mxjax import checkpoint
from mxjax.checkpoint import converting, writing
from mxjax.cli import app
from tests.checkpoint.fixtures import write
from tests.support import NAMED, assert_same_bits, awkward, normal, quick_if


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def stored(folder):
    with safetensors.safe_open(f"{folder}/model.safetensors", "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
    return {name: (x.get_dtype(), *x.get_shape()) for name, x in slices.items()}


def settings(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]


def test_the_compressed_tensors_layout():
    formats = {"a": "nvfp4", "b": "mxfp4", "c": "mxfp8"}
    tensors = {f"{name}.weight": mx.quantize(normal(3, 64), f) for name, f in formats.items()}
    checkpoint.save("out", tensors | {"d.weight": normal(3, 64)})
    assert stored("out") == {
        "a.weight_packed": ("U8", 3, 32),
        "a.weight_scale": ("F8_E4M3", 3, 4),
        "a.weight_global_scale": ("F32", 1),
        "b.weight_packed": ("U8", 3, 32),
        "b.weight_scale": ("U8", 3, 2),
        "c.weight": ("F8_E4M3", 3, 64),
        "c.weight_scale": ("U8", 3, 2),
        "d.weight": ("F32", 3, 64),
    }
    assert (settings("out")["format"], settings("out")["ignore"]) == (
        "mixed-precision",
        ["d", "lm_head"],
    )
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1
    with pytest.raises(ValueError, match=r"a\.input_global_scale"):
        checkpoint.save("more", tensors, activations=True)
    checkpoint.save("more", tensors | {"a.input_global_scale": np.float32([3])}, activations=True)
    groups = settings("more")["config_groups"].values()
    assert [group["input_activations"]["dynamic"] for group in groups] == [True, True, "local"]


def test_tiles_are_served_as_blocks():
    x = mx.quantize(normal(20, 48), mx.recipes.nvfp4().forward.rhs)
    checkpoint.save("out", {"a.weight": x})
    assert settings("out")["format"] == "nvfp4-pack-quantized"
    assert_same_bits(checkpoint.load("out")["a.weight"], x)
    file = Path("out/model.safetensors")  # Other programs do not read mxjax's notes.
    file.write_bytes(file.read_bytes().replace(b'"mxjax":', b'"other":'))
    served = checkpoint.load("out")["a.weight"]
    assert served.format.name == "nvfp4"
    np.testing.assert_array_max_ulp(mx.dequantize(served), mx.dequantize(x), 2)


def test_every_tensor_scale_comes_back():
    x = mx.quantize(normal(2, 16), "nvfp4")
    scales = np.float32([*np.exp(normal(200) * 9), 1e-42, 3e38])
    assert (1 / (1 / scales[:200]) != scales[:200]).any()
    tensors = {
        f"{i}.weight": mx.MXArray(x.data, x.scales, g, x.format, -1, 16)
        for i, g in enumerate(scales)
    }
    checkpoint.save("out", tensors)
    assert_same_bits(dict(checkpoint.load("out")), tensors)


QUANTIZERS = [
    *NAMED,
    mx.Quantizer("nvfp4", per_row=True),
    mx.Quantizer("mxfp4", prescale=0.75),
    mx.Format("e2m1", (16, 16), "e4m3", tensor_scale=True),
    mx.Format(mx.Element(1, 3), 8, "e5m3"),
]


@pytest.mark.parametrize(
    "quantizer", [quick_if(i % 5 == 1, q) for i, q in enumerate(QUANTIZERS)], ids=str
)
def test_any_array_round_trips(quantizer, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 300)
    rng = np.random.default_rng(0)
    cases = [((3, 64), -1), ((3, 64), -1), ((64, 3), 0), ((2, 5, 37), -1), ((0, 32), -1)]
    tensors = {
        f"{i}.weight": mx.quantize(awkward(rng, shape), quantizer, axis)
        for i, (shape, axis) in enumerate(cases)
    }
    tensors["nan.weight"] = mx.quantize(np.full((3, 64), np.nan, np.float32), quantizer)
    tensors["stacked"] = jax.vmap(lambda x: mx.quantize(x, quantizer))(normal(2, 3, 64))
    checkpoint.save("out", tensors)
    assert "model.safetensors.index.json" in listing("out")
    assert_same_bits(dict(checkpoint.load("out")), tensors)
    for x in tensors.values():
        assert_same_bits(mx.dequantize(x.mT), mx.dequantize(x).mT)


def test_plain_arrays_round_trip_whatever_their_names():
    tensors = {
        "fortran": np.asfortranarray(normal(3, 4)),
        "a.weight": np.ones((2, 16), np.uint8),
        "a.weight_scale": np.ones((2, 1), np.uint8),
        "b.weight": normal(2, 3).astype(ml_dtypes.float8_e5m2),
        "step <é>": np.array(2**40),
        "mask": np.array([True, False]),
    }
    checkpoint.save("out", tensors | {"big": normal(3).astype(">f8")})
    assert_same_bits(dict(checkpoint.load("out")), tensors | {"big": normal(3).astype("f8")})
    with pytest.raises(ValueError, match="Two tensors"):
        checkpoint.save("more", tensors | {"a.weight": mx.quantize(normal(2, 32), "mxfp4")})
    with pytest.raises(TypeError, match="array of numbers"):
        checkpoint.save("more", {"nested": {"w": normal(2)}})
    assert listing() == ["out"]


def test_a_checkpoint_of_version_1():
    loaded = checkpoint.load(Path(__file__).with_name("version-1"))
    x = np.linspace(-3, 7, 64, dtype=np.float32).reshape(2, 32)
    expected = {"a.weight": mx.quantize(x, "nvfp4"), "b": mx.quantize(x, "mxfp6_e3m2", 0), "c": x}
    assert_same_bits(dict(loaded), expected)


def test_damaged_or_newer_metadata():
    checkpoint.save("out", {"w": mx.quantize(normal(2, 32), "mxint8")})
    file = Path("out/model.safetensors")
    whole = file.read_bytes()
    for old, new, message in [
        (b'version\\": 1', b'version\\": 2', "Update mxjax"),
        (b'"w.mx_scales":', b'"w.mx_scalez":', "does not fit"),
        (b'length\\": 32', b'length\\": 33', "damaged"),
    ]:
        file.write_bytes(whole.replace(old, new))
        with pytest.raises(ValueError, match=message):
            dict(checkpoint.load("out"))


SHAPES = {"q_proj": 8, "k_proj": 4, "v_proj": 4, "o_proj": 5, "gate": 3}
MODEL = {
    f"model.layers.{i}.{name}.weight": (normal(rows, 64, seed=i) * (j + 1)).astype(
        ml_dtypes.bfloat16
    )
    for i in range(2)
    for j, (name, rows) in enumerate(SHAPES.items())
} | {
    "model.gate_proj.weight": np.full((3, 32), 1, np.float32),
    "model.up_proj.weight": np.full((3, 32), -2, np.float32),
    "model.ragged.weight": normal(4, 40),
    "model.norm.weight": normal(64),
    "model.embed_tokens.weight": normal(9, 64),
    "lm_head.weight": normal(9, 64),
}


def convert(*options, status=0, destination="out"):
    result = CliRunner().invoke(
        app, ["convert", "model", destination, *options], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("format", [quick_if(name == "nvfp4", name) for name in NAMED])
def test_convert(format, monkeypatch):
    monkeypatch.setattr(converting, "CHUNK", 192)
    write(MODEL, model_type="llama")
    for name in ("tokenizer.json", "secrets.json"):
        Path("model", name).write_text("é")
    text = convert("--format", format, "--exclude", "layers.1.o_proj")
    assert "Quantised 9 weights" in text or "fp8" in format
    assert listing("out") == ["config.json", "model.safetensors", "tokenizer.json"]
    loaded = checkpoint.load("out")
    assert loaded.config["model_type"] == "llama" and list(loaded) == sorted(MODEL)
    kept = ["gate.", "norm", "embed", "lm_head", "1.o_proj", *["ragged"] * (format[0] != "f")]
    for name, x in MODEL.items():
        if any(part in name for part in kept):
            assert_same_bits(loaded[name], x)
            continue
        group = next(
            (g for g in (["q_", "k_", "v_"], ["gate_", "up_"]) if any(f".{p}" in name for p in g)),
            [],
        )
        members = [MODEL[f"{name.rsplit('.', 2)[0]}.{p}proj.weight"] for p in group] or [x]
        scale = mx.quantize(np.vstack(members), format).tensor_scale
        assert_same_bits(loaded[name], mx.quantize(x, format, tensor_scale=scale))
    if format == "nvfp4":
        # A server that fuses these keeps one tensor scale.
        gate, up = loaded["model.gate_proj.weight"], loaded["model.up_proj.weight"]
        assert gate.tensor_scale == up.tensor_scale
        assert (mx.dequantize(gate) == 1).all() and (mx.dequantize(up) == -2).all()


def test_gpt2_is_blocked_along_its_inputs():
    write({"h.0.mlp.c_fc.weight": normal(64, 7), "wte.weight": normal(9, 64)}, model_type="gpt2")
    assert "only mxjax reads" in convert("--format", "mxfp4", "--include", "wte")
    expected = mx.quantize(normal(64, 7), "mxfp4", 0), mx.quantize(normal(9, 64), "mxfp4")
    assert_same_bits(tuple(checkpoint.load("out").values()), expected)


def test_convert_destroys_nothing(monkeypatch):
    write(MODEL)
    options = ("--format", "mxfp4")
    assert "matches no layer" in convert(*options, "--exclude", "typo", status=1)
    assert "No weight can be" in convert(*options, "--exclude", "*", status=1)
    assert "replace the source" in convert(*options, "--overwrite", destination="model", status=1)
    convert(*options)
    before = Path("out/model.safetensors").read_bytes()
    assert "exists" in convert(*options, status=1)
    with pytest.raises(ValueError, match="mxfp4 already"):
        checkpoint.convert("out", "again", "nvfp4")

    with monkeypatch.context() as patch:
        patch.setattr(writing, "compressed_config", lambda *_: signal.raise_signal(signal.SIGTERM))
        convert(*options, "--overwrite", status=130)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # As a full disk does.
    try:
        text = convert(*options, "--overwrite", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "nothing was saved" in text
    write(MODEL | {"z.weight": np.full((2, 32), -np.inf, np.float16)})
    assert "'z.weight' holds NaN or infinity" in convert(*options, "--overwrite", status=1)
    assert listing() == ["model", "out"] and Path("out/model.safetensors").read_bytes() == before

    convert(*options, "--overwrite", "--exclude", "z", "--scale-rule", "ceil")
    assert Path("out/model.safetensors").read_bytes() != before
    Path("out/notes.md").touch()
    assert "would delete 'notes.md'" in convert(*options, "--overwrite", status=1)


def test_convert_takes_arrays_as_numpy_saves_them():
    w, others = normal(6, 64), {"steps": np.arange(3), "a <b>.bias": normal(6).astype("f8")}
    with open("My [red]Model.NPZ", "wb") as file:
        np.savez(file, **{"a <b>.weight": np.asfortranarray(w).astype(">f4")}, **others)
    checkpoint.convert("My [red]Model.NPZ", "new folder/out", "mxfp4")
    expected = others | {"a <b>.weight": mx.quantize(w, "mxfp4")}
    assert_same_bits(dict(checkpoint.load("new folder/out")), expected)
    np.savez("wide.npz", **{"a.weight": w.astype("f8")})
    with pytest.raises(ValueError, match=r"is float64\. Save it as float32"):
        checkpoint.convert("wide.npz", "out", "mxfp4")
