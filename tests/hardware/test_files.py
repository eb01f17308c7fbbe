import dataclasses
import json
import pickle
import random

import pytest

import mxjax as mx
from mxjax import hardware
from mxjax._src.units.model import attested
from tests.checkpoint.damage import damaged_bytes, damaged_json
from tests.support import quick_if


@pytest.mark.parametrize("name", hardware.MODELS)
def test_models_round_trip(name, tmp_path):
    hardware.save(hardware.MODELS[name], tmp_path / "m.json", notes={"by": "me"})
    assert hardware.load(tmp_path / "m.json") == hardware.MODELS[name]
    with pytest.raises(FileExistsError):
        hardware.save(hardware.ada, tmp_path / "m.json")
    assert [path.name for path in tmp_path.iterdir()] == ["m.json"]


def test_a_file_of_version_1():
    model = hardware.load(__file__.replace("test_files.py", "model-1.json"))
    assert model == attested("silicon", hardware.hopper.replace(name="hopper", paths=()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_edited_model_loses_its_evidence(tmp_path, encoding):
    hardware.save(hardware.ada, path := tmp_path / "m.json")
    text = path.read_text()
    path.write_text(text, encoding, newline="\r\n")
    assert hardware.load(path).evidence == "silicon"
    path.write_text(text.replace('"sum_bits": 13', '"sum_bits": 14'), encoding)
    assert (hardware.load(path).evidence, hardware.load(path).sum_bits) == ("inferred", 14)


def test_bad_files(tmp_path):
    hardware.save(hardware.ada, path := tmp_path / "m.json")
    text, record = path.read_text(), json.loads(path.read_text())
    for content, message in [
        (text[:-30].encode(), "not a whole model file"),
        (b"[]", "format is None"),
        (b"[" * 100_000, "not a whole model file"),
        (pickle.dumps(1), "not a whole model file"),
        (json.dumps(record | {"version": 2}).encode(), "needs a newer mxjax"),
        (text.replace('"c_bits"', '"d_bits"').encode(), "d_bits"),
        (text.replace('"c_bits": 13', '"c_bits": 99').encode(), "c_bits must be"),
        (text.replace("false", '"false"').encode(), "True or False"),
        (text.replace('"e4m3"', '"e9m9"').encode(), "e9m9"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            hardware.load(path)


@pytest.mark.parametrize("count", [quick_if(count < 1000, count) for count in (100, 2000)])
@pytest.mark.parametrize("name", ["ada", "blackwell"])
def test_seeded_damage(name, count, tmp_path):
    """A damaged file gives one line of error, the same model, or one that claims no evidence."""
    hardware.save(original := hardware.MODELS[name], path := tmp_path / "m.json")
    record, refused = json.loads(data := path.read_bytes()), 0
    record["model"]["inputs"] = record["model"]["inputs"][:1]
    record["model"]["inputs"][0][0]["element"] = dataclasses.asdict(mx.Element(3, 2))
    for seed in range(count):
        rng = random.Random(seed)
        edited = json.dumps(damaged_json(record, rng)).encode()
        path.write_bytes(edited if seed % 4 else damaged_bytes(data, rng))
        try:
            model = hardware.load(path)
        except ValueError as error:
            assert len(str(error).splitlines()) == 1
            refused += 1
            continue
        assert model == original or model.evidence == "inferred"
        assert isinstance(model.name, str) and repr(model) and model in {model}
        hardware.save(model, path, overwrite=True)
        assert hardware.load(path) == model
    assert refused > count // 2
