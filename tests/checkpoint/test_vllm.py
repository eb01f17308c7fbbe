"""Folders in vLLM's own loader. `.ci/vllm` installs it apart, and runs these."""

import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from mxjax import checkpoint, ptq
from mxjax._src.families import FAMILIES

if "MXJAX_VLLM_PYTHON" not in os.environ:
    pytest.skip("MXJAX_VLLM_PYTHON does not name a Python with vLLM", allow_module_level=True)

from tests.checkpoint import decoding, tiny

pytestmark = [pytest.mark.exhaustive, pytest.mark.vllm]

TOKENS = np.arange(3, 67).reshape(2, 32).tolist()
SPECIAL = {
    "gpt_oss": ("mxfp4", {}),
    "granitemoe": ("nvfp4", {"exclude": ["input_linear", "output_linear"]}),
}
ACCEPTED = [
    *((n, *SPECIAL.get(n, ("nvfp4", {}))) for n, row in FAMILIES.items() if "vllm" in row.readers),
    *(
        (name, format, options)
        for name in ("qwen3", "qwen3_moe")
        for format, options in [
            ("mxfp4", {}),
            ("mxfp4", {"activations": True}),
            ("mxfp4", {"activations": "mxfp8"}),
            ("mxfp6_e2m3", {}),
            ("mxfp6_e2m3", {"activations": "mxfp8"}),
            ("mxfp8", {}),
        ]
    ),
    *(
        (name, "nvfp4", {"exclude": "layers.0"})
        for name in ("llama", "mixtral", "gemma3", "qwen2_vl")
    ),
    *(
        (name, "nvfp4", {"exclude": "experts"})
        for name in ("qwen3_moe", "mixtral", "gpt_oss", "llama4", "qwen3_vl_moe")
    ),
    ("qwen3", "nvfp4", {"tokens": TOKENS, "activations": True}),
    ("qwen3", "mxfp4", {"tokens": TOKENS, "activations": "mxfp8"}),
    ("qwen3_moe", "nvfp4", {"tokens": TOKENS, "activations": True}),
    ("qwen3", "mxfp4", {"tokens": TOKENS, "rotate": True}),
    ("gpt_oss", "mxfp4", {"tokens": TOKENS}),
    ("qwen3", ["nvfp4", "mxfp8"], {"tokens": TOKENS, "bits": 6, "activations": True}),
    ("qwen3_moe", ["mxfp4", "mxfp6_e2m3"], {"tokens": TOKENS, "bits": 5.5}),
]
REFUSED = [
    ("qwen3", "nvfp4", {"exclude": "k_proj"}),
    ("qwen3", "nvfp4", {"include": "embed_tokens"}),
    ("qwen3", "mxfp6_e2m3", {"activations": True}),
    ("qwen3", "nvfp4", {"activations": "mxfp8"}),
    ("qwen3_moe", "nvfp4", {"exclude": "experts.*.down_proj"}),
    ("qwen3_moe", "nvfp4", {"exclude": "experts.1"}),
]
CASES = ACCEPTED + REFUSED


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def results(root):
    """One process loads them all, since vLLM is slow to import."""
    jobs = []
    for i, (name, format, options) in enumerate(CASES):
        source, out, twin = root / name, root / str(i), root / f"{i}-decoded"
        if not source.exists():
            tiny.save(name, source, "" if name == "modernbert" else None)
            if name in tiny.REPUBLISHED:
                tiny.as_published(source)
        if i < len(ACCEPTED):
            convert = ptq.convert if "tokens" in options else checkpoint.convert
            assert convert(source, out, format, target="vllm", **options).portable
        else:
            with mock.patch("mxjax.checkpoint.planning.refuse"):
                checkpoint.convert(source, out, format, target="vllm", **options)
        decoding.write_decoded(source, out, twin)
        jobs.append([out.name, twin.name])
    (root / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("in_vllm.py")
    command = [os.environ["MXJAX_VLLM_PYTHON"], script, "jobs.json", "results.json"]
    subprocess.run(command, cwd=root, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return list(json.loads((root / "results.json").read_text()).values())


@pytest.mark.parametrize("case", ACCEPTED, ids=str)
def test_vllm_holds_the_stored_values(case, results):
    result = results[CASES.index(case)]
    assert result.get("wrong") == [] and result["quantised"], result.get("error", result)


@pytest.mark.parametrize("case", REFUSED, ids=str)
def test_what_is_refused_here_fails_there(case, results, root):
    (name, format, options), result = case, results[CASES.index(case)]
    assert result.get("error") or result["wrong"]
    with pytest.raises(ValueError, match="For vllm"):
        checkpoint.convert(root / name, "out", format, target="vllm", **options)
