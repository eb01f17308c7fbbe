"""The Hub's own client, against a server on this machine."""

import hashlib
import http.server
import json
import threading
import urllib.parse
from pathlib import Path, PurePath

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, errors

from mxjax import checkpoint
from mxjax._src.sources import INDEX, is_weights, locate

NAME = "owner/model"
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
COPIES = [
    "consolidated.safetensors",
    "consolidated.safetensors.index.json",
    "model.fp16.safetensors",
    "pytorch_model-00001-of-00002.bin",
    "pytorch_model.bin.index.json",
    "tf_model.h5",
    "flax_model.msgpack",
    "rust_model.ot",
    "model.ckpt.data-00000-of-00001",
    "original/consolidated.00.pth",
    "original/model.safetensors",
    "metal/model.bin",
    "onnx/model_qint8.onnx",
    "onnx/model.onnx_data",
    "openvino/openvino_model.xml",
    "coreml/a.mlpackage/Manifest.json",
    "Q4_K_M.gguf",
    "64.tflite",
]
SIDE_FILES = [
    "LICENSE",
    "tokenizer.model",
    "training_args.bin",
    "adapter_model.safetensors",
    "model_head.pkl",
    "modeling_toy.py",
    "2_Dense/model.safetensors",
    "2_Dense/pytorch_model.bin",
    "voices/a.pt",
    "original/params.json",
]


def weights(**values):
    return safetensors.numpy.save({name: np.float32([x]) for name, x in values.items()})


def values(source, **options):
    return {name: x.item() for name, x in checkpoint.load(source, **options).items()}


SHARDED = {
    "config.json": b"{}",
    INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
    SHARDS[0]: weights(a=1),
    SHARDS[1]: weights(b=2),
    **{name: weights(**{name: 9}) for name in COPIES + SIDE_FILES},
}


def digest(data):
    return hashlib.sha1(repr(data).encode()).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        known = hub.revisions | {digest(files): files for files in hub.revisions.values()}
        parts = path.removeprefix("/api/models").removeprefix(f"/{NAME}").split("/", 3)[1:]
        kind, revision, *file = parts if len(parts) > 1 else ("revision", "main")
        if hub.down:
            return self.reply(b"", 503)
        if (files := known.get(revision)) is None:
            return self.reply(b"", 404, **{"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            return self.reply(json.dumps({"id": NAME, "sha": digest(files)}).encode())
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.reply(json.dumps(tree).encode())
        hub.sent += file if self.command == "GET" else []
        data = files[file[0]]
        return self.reply(data, ETag=f'"{digest(data)}"', **{"X-Repo-Commit": digest(files)})

    do_HEAD = do_GET

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.revisions, server.sent, server.down = {"main": SHARDED}, [], False
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        assert huggingface_hub.HfApi().endpoint == address
        assert huggingface_hub.hf_hub_url(NAME, "config.json").startswith(address)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["offline", "unreachable", "failing"])
def disconnect(request, hub, monkeypatch):
    return {
        "offline": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
        "unreachable": lambda: (hub.shutdown(), hub.server_close()),
        "failing": lambda: setattr(hub, "down", True),
    }[request.param]


def test_what_is_a_copy_of_the_weights():
    assert [name for name in SHARDED if is_weights(PurePath(name))] == [INDEX, *SHARDS, *COPIES]


def test_only_what_is_asked_for_is_downloaded(hub, capsys):
    locate(NAME, weights=False)
    assert "Fetching" not in capsys.readouterr().err
    assert hub.sent == ["config.json"]
    assert values(NAME) == {"a": 1, "b": 2}
    assert sorted(hub.sent[1:]) == [*SHARDS, INDEX]
    folder = locate(NAME, side_files=True)
    assert sorted(hub.sent[4:]) == sorted(SIDE_FILES)
    assert checkpoint.load(NAME).files == tuple(folder / shard for shard in SHARDS)


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        (SHARDS, ["consolidated.safetensors"]),
        (["model.safetensors"], ["consolidated.safetensors", "adapter_model.safetensors"]),
        (["consolidated.safetensors"], ["lora.safetensors"]),
        (["a[1].safetensors", "b.safetensors"], ["more/c.safetensors"]),
    ],
)
def test_one_copy_without_an_index(hub, wanted, others):
    files = hub.revisions["main"] = {name: weights(**{name: 1}) for name in wanted + others}
    assert list(values(NAME)) == sorted(hub.sent) == wanted
    for name, data in files.items():
        Path("local", name).parent.mkdir(exist_ok=True)
        Path("local", name).write_bytes(data)
    assert list(values("local")) == wanted


def test_revisions(hub):
    old = hub.revisions["v1"] = {"model.safetensors": weights(a=5)}
    assert values(NAME, revision="v1") == values(NAME, revision=digest(old)) == {"a": 5}
    assert values(NAME) == {"a": 1, "b": 2}
    with pytest.raises(ValueError, match=r"at revision 'v2' \(RevisionNotFoundError"):
        checkpoint.load(NAME, revision="v2")
    with pytest.raises(ValueError, match="revision applies to a model on the Hub"):
        checkpoint.load(locate(NAME), revision="v1")
    with pytest.raises(ValueError, match="must name a branch"):
        checkpoint.load(NAME, revision="")


def test_a_partial_cache_opens(hub, disconnect):
    folder = Path(huggingface_hub.snapshot_download(NAME, allow_patterns=list(SHARDED)[:4]))
    disconnect()
    assert values(NAME) == {"a": 1, "b": 2}
    if hasattr(errors, "IncompleteSnapshotError"):  # Earlier clients cannot tell.
        with pytest.warns(UserWarning, match="Only the cached files.*LICENSE"):
            assert locate(NAME, side_files=True) == folder
    (folder / SHARDS[1]).unlink()
    with pytest.raises(ValueError, match=SHARDS[1]):
        checkpoint.load(NAME)
    with pytest.raises(ValueError, match="did not supply it at revision 'v1'"):
        checkpoint.load(NAME, revision="v1")


def test_modelopt_settings_in_their_own_file_are_fetched(hub):
    settings = json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}).encode()
    hub.revisions["main"] = SHARDED | {"hf_quant_config.json": settings}
    with pytest.raises(ValueError, match="ModelOpt NVFP4_AWQ"):
        checkpoint.load(NAME)
