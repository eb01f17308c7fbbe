"""Every row of the table of families, converted and run in transformers."""

from pathlib import Path

import numpy as np
import pytest

import mxjax as mx
from mxjax import checkpoint
from mxjax._src.families import FAMILIES
from tests.support import assert_same_bits

torch = pytest.importorskip("torch", reason="needs the optional extra: pip install '.[peers]'")
tiny = pytest.importorskip("tests.checkpoint.tiny")
decoding = pytest.importorskip("tests.checkpoint.decoding")
pytestmark = pytest.mark.exhaustive

STACKING = [
    *[
        "mixtral",
        "phimoe",
        "olmoe",
        "qwen2_moe",
        "qwen3_moe",
        "qwen3_next",
        "glm4_moe",
        "deepseek_v3",
    ],
    *["qwen3_5_moe", "qwen3_5_moe_text"],
]
# What keeps the experts of a family whose quantised ones transformers cannot take.
KEEP = {"granitemoe": ["input_linear", "output_linear"], "qwen3_vl_moe": ["experts"]}


def outputs(name, folder, kind=None, dtype="auto"):
    torch.manual_seed(0)  # For heads that the folder lacks.
    model, problems = tiny.auto_class(name, kind).from_pretrained(
        folder, output_loading_info=True, dtype=dtype
    )
    with torch.no_grad():
        result = model(**tiny.inputs(name, model.dtype))
    tensors = [x.float().flatten() for x in result.values() if isinstance(x, torch.Tensor)]
    return torch.cat(tensors).numpy(), {key: sorted(x) for key, x in problems.items() if x}


def assert_runs_as_decoded(name, kind=None, dtype="auto", source="source"):
    """`out` gives the outputs of the source's model, holding the weights that `out` decodes to."""
    decoding.write_decoded(source, "out", "decoded")
    (found, problems), (expected, usual), (original, _) = (
        outputs(name, folder, kind, dtype) for folder in ("out", "decoded", source)
    )
    assert problems == usual
    np.testing.assert_array_equal(found, expected)
    assert 0 < np.linalg.norm(found - original) < np.linalg.norm(original)


def test_each_row_is_tested():
    assert tiny.KINDS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].readers])
def test_a_family_runs_in_transformers(name, format):
    tiny.save(name, "source")
    exclude = KEEP.get(name, [])
    if format == "nvfp4" and name in STACKING:
        with pytest.raises(ValueError, match=r"drops the tensor scales.*use mxfp4.*--for vllm"):
            checkpoint.convert("source", "out", format)
        return
    if format == "nvfp4" and name == "gpt_oss":
        exclude = ["experts"]
    if exclude:
        with pytest.raises(ValueError, match="exclude"):
            checkpoint.convert("source", "out", format)
        assert not Path("out").exists()
    report = checkpoint.convert("source", "out", format, exclude=exclude)
    assert report.portable and "transformers" in report.readers
    assert "not among" not in str(report) or name in ("opt", "electra", "albert", "deberta-v2")
    has_experts = name in (*STACKING, "gpt_oss", "llama4", "llama4_text")
    assert any(".experts." in x for x in report.converted) == (has_experts and not exclude)
    assert_runs_as_decoded(name)


@pytest.mark.parametrize(
    ("name", "saved", "loaded"),
    [
        ("llama", "", "ForCausalLM"),
        ("llama", "ForCausalLM", ""),
        ("llama", "ForSequenceClassification", "ForSequenceClassification"),
        ("bert", "", ""),
        ("bert", "", "ForSequenceClassification"),
        ("roberta", "ForSequenceClassification", "ForSequenceClassification"),
        ("distilbert", "ForQuestionAnswering", "ForQuestionAnswering"),
        ("llava", "ForImageTextToText", ""),
        ("qwen2_vl", "ForImageTextToText", ""),
    ],
)
def test_other_heads(name, saved, loaded):
    tiny.save(name, "source", saved)
    assert checkpoint.convert("source", "out", "mxfp4", exclude=["layer*.1"]).portable
    assert_runs_as_decoded(name, loaded)


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("llama", "mxfp8", {"exclude": "k_proj"}),
        ("llama", "mxfp6_e2m3", {"exclude": "layers.0"}),
        ("llama", "nvfp4", {"include": ["lm_head", "embed_tokens"]}),
        ("gemma", "mxfp4", {"include": "embed_tokens"}),
        ("gemma3", "nvfp4", {"exclude": ["vision_tower", "layers.0"]}),
        ("gemma3", "mxfp4", {"include": "vision_tower"}),
        ("t5", "mxfp8", {}),
        ("qwen3_moe", "mxfp6_e2m3", {"exclude": "self_attn"}),
        ("llama4_text", "mxfp8", {"exclude": "layers.0"}),
    ],
    ids=str,
)
def test_options(name, format, options):
    tiny.save(name, "source")
    checkpoint.convert("source", "out", format, target="transformers", **options)
    assert_runs_as_decoded(name)


@pytest.mark.parametrize("name", tiny.REPUBLISHED)
def test_published_names_and_axes(name):
    tiny.as_published(tiny.save(name, "source"))
    assert checkpoint.convert("source", "out", "nvfp4", exclude=KEEP.get(name, [])).portable
    assert_runs_as_decoded(name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_other_types(name, dtype):
    tiny.save(name, "source", dtype=dtype)
    assert "decodes the weights" in str(checkpoint.convert("source", "out", "mxfp4"))
    assert_runs_as_decoded(name)
    assert "bfloat16" in str(checkpoint.convert("source", "more", "mxfp4", activations="mxfp8"))
    found, expected = (outputs(name, folder)[0] for folder in ("more", "out"))
    assert 0 < np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)


def test_activations_need_modules_that_stay_packed():
    tiny.save("t5", "source")
    with pytest.raises(ValueError, match="must decode this model"):
        checkpoint.convert("source", "out", "mxfp4", activations="mxfp8")


def test_stacked_experts_of_a_family_that_also_has_them_apart():
    tiny.save("qwen3_5_moe", "apart")
    model = tiny.auto_class("qwen3_5_moe").from_pretrained("apart")
    model.save_pretrained("source", save_original_format=False)
    assert any(
        len(shape) == 3 and "experts" in n for n, shape in checkpoint.load("source").shapes.items()
    )
    assert checkpoint.convert("source", "out", "mxfp4").portable
    assert_runs_as_decoded("qwen3_5_moe")


@pytest.mark.parametrize("name", [name for name, row in FAMILIES.items() if not row.readers])
def test_a_family_that_no_server_takes(name):
    tiny.save(name, "source")
    with pytest.raises(ValueError, match="--for mxjax"):
        checkpoint.convert("source", "out", "mxfp4", target="transformers")
    assert not checkpoint.convert("source", "out", "mxfp4").portable
    original, axis = checkpoint.load("source"), -2 if name == "gpt2" else -1
    rule = mx.Quantizer("mxfp4", "even")
    for key, x in (loaded := checkpoint.load("out")).items():
        expected = original[key]
        assert_same_bits(
            x, mx.quantize(expected, rule, axis) if key in loaded.quantised else expected
        )
    assert len(loaded.quantised) == {"gpt2": 8, "dinov2": 6}[name]


def test_w4a8_quantises_activations_less_than_w4a4():
    tiny.save("llama", "source")
    for folder, activations in [("a16", False), ("a8", "mxfp8"), ("a4", True)]:
        checkpoint.convert("source", folder, "mxfp4", activations=activations)
    a16, a8, a4 = (outputs("llama", folder)[0] for folder in ("a16", "a8", "a4"))
    assert 0 < 2 * np.linalg.norm(a8 - a16) < np.linalg.norm(a4 - a16)


def test_a_model_in_two_formats():
    tiny.save("llava", "source")
    tensors = dict(checkpoint.load("source"))
    for name, x in tensors.items():
        if name.startswith("language_model") and name.endswith("_proj.weight"):
            tensors[name] = mx.quantize(x, "mxfp4" if "mlp" in name else "mxfp8")
    checkpoint.save("out", tensors, base="source")
    assert_runs_as_decoded("llava")


def test_minilm_embeds_sentences_as_before():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert checkpoint.convert(name, "out", "nvfp4").portable
    assert Path("out/1_Pooling/config.json").exists()
    tokens = tiny.transformers.AutoTokenizer.from_pretrained("out")(
        "A cat sat.", return_tensors="pt"
    )
    with torch.no_grad():
        x, y = (
            tiny.auto_class("bert", "").from_pretrained(f)(**tokens)[0].mean(1)
            for f in ("out", name)
        )
    assert 0.97 < torch.cosine_similarity(x, y).item() < 1
