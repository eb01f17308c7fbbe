"""Files as files: their types and paths, and what happens to them while they are open."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from mxjax import checkpoint
from mxjax._src.sources import FLOAT8, pinned
from tests.checkpoint import fixtures
from tests.support import assert_same_bits, normal

X = normal(3, 4)
SAVE = {
    "x.npy": np.save,
    "x.npz": lambda path, x: np.savez(path, x=x),
    "x.safetensors": lambda path, x: save_file({"x": x}, path),
    "fp8.safetensors": lambda path, x: save_file({"x": x.astype(fixtures.F8)}, path),
}


def rewrite(path, other):
    """In place, with the same size and modification time, as `cp -p` may leave them."""
    before = path.stat()
    path.write_bytes(other.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "replaced": lambda path, other: other.replace(path),
    "rewritten": rewrite,
    "truncated": lambda path, other: os.truncate(path, 20),
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", SAVE)
def test_an_open_checkpoint_never_gives_other_bytes(name, change):
    SAVE[name](f"other-{name}", -X)
    SAVE[name](name, X)
    loaded = checkpoint.load(name)
    before = loaded["x"]
    CHANGES[change](Path(name), Path(f"other-{name}"))
    with pytest.raises(ValueError, match=r"has (changed|gone) since it was opened"):
        loaded["x"]
    assert_same_bits(before, X.astype(before.dtype))


@pytest.mark.parametrize("name", SAVE)
def test_shapes_and_files_outlast_the_working_folder(name, tmp_path, monkeypatch):
    SAVE[name](name, X)
    loaded = checkpoint.load(name)
    monkeypatch.chdir("..")
    assert (loaded.files, loaded.shapes) == ((tmp_path / name,), {"x": (3, 4)})
    assert_same_bits(x := loaded["x"], X.astype(x.dtype))


def test_more_shards_than_descriptors(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(pinned, "TICK", 0)
    for i in range(300):
        save_file({f"{i:03}": np.int32([i])}, f"model-{i + 1:05}-of-00300.safetensors")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        found = [x.item() for x in checkpoint.load(".").values()]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found == list(range(300))


def test_every_plain_type():
    types = [*"?bBhHiIqQefd", ml_dtypes.bfloat16, *FLOAT8.values(), np.complex64]
    tensors = {f"{np.dtype(t)}.x": abs(9 * X).astype(t) for t in types}
    tensors |= {"a.weight": X.astype(np.float64), "scalar": np.array(2.0), "empty": X[:0]}
    save_file(tensors, "x.safetensors")
    assert_same_bits(dict(checkpoint.load("x.safetensors")), tensors)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, fixtures.F8, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_types_that_numpy_saves_as_bytes(name, dtype):
    SAVE[name](name, X.astype(dtype))
    with pytest.raises(ValueError, match="how NumPy saves bfloat16 and the 8-bit floats"):
        dict(checkpoint.load(name))


def test_paths_that_lead_nowhere():
    Path("loop.npy").symlink_to("loop.npy")
    Path("broken.npy").symlink_to("gone.npy")
    os.mkfifo("pipe.npy")
    for source, message in [
        ("~no-such-user/x.npy", "does not exist"),
        ("", "does not exist"),
        ("loop.npy", "symbolic links"),
        ("broken.npy", "No such file"),
        ("pipe.npy", "is a pipe"),
        ("x" * 300, "too long"),
    ]:
        with pytest.raises(ValueError, match=message):
            checkpoint.load(source)
    folder = fixtures.write({"x": X})
    Path(folder, "hf_quant_config.json").symlink_to("hf_quant_config.json")
    with pytest.raises(ValueError, match=r"hf_quant_config\.json'.*symbolic links"):
        checkpoint.load(folder)


PEAKS = """
import re, sys, jax
from pathlib import Path
from mxjax import checkpoint

def kilobytes(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

dict(checkpoint.load("model"))  # The first array starts the compiler.
for source in sys.argv[1:]:
    loaded = checkpoint.load(source)
    for name in loaded:
        Path("/proc/self/clear_refs").write_text("5")
        before = kilobytes("VmRSS")
        size = jax.block_until_ready(loaded[name]).nbytes
        print((kilobytes("VmHWM") - before) * 1024 / size)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_tensor_is_held_once(monkeypatch):
    x, one = np.ones((8192, 8192), np.uint8), np.float32([1])
    scales = x[:, :1024].copy().view(fixtures.F8)
    tensors = {"plain": x.view(ml_dtypes.bfloat16), "a.weight": x, "a.weight_scale": scales}
    tensors |= {"a.weight_scale_2": one, "e.up_proj_weight_scale_2": one}
    tensors["e.up_proj"] = x.reshape(16, 512, 8192)
    tensors["e.up_proj_weight_scale"] = scales.reshape(16, 64, 8192)
    save_file(tensors, "x.safetensors")
    np.save("x.npy", x.view(">f4"))
    np.savez("x.npz", x=x)
    fixtures.write(*fixtures.example("modelopt nvfp4")[:2])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-c", PEAKS, "x.safetensors", "x.npy", "x.npz"]
    peaks = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert len(peaks) == 5 and max(map(float, peaks)) < 1.4, peaks
