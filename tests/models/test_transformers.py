"""Our logits and scores against those of transformers, from the same folders."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest

import mxjax as mx
from mxjax import checkpoint, models
from mxjax.models.architecture import RUNNABLE
from mxjax.models.text import tokenizer_of
from tests.support import quick_if

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.checkpoint import tiny  # noqa: E402

TOKENS = np.random.default_rng(0).integers(0, 128, (2, 24))
TOLERANCE = 2e-5  # Of the largest logit.
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 5}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, **more}}


CASES = {
    "llama": ("llama", HEADS),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "hidden_act": "relu"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", rope("linear", factor=3.0)),
    "llama-3": ("llama", rope("llama3", **STRETCH, low_freq_factor=1.0, high_freq_factor=4.0)),
    "llama-yarn": ("llama", rope("yarn", **STRETCH, beta_fast=4.0)),
    "llama-mscale": ("llama", rope("yarn", **STRETCH, mscale=2.0, mscale_all_dim=0.5)),
    "mistral": ("mistral", HEADS | WINDOW),
    "qwen2": ("qwen2", HEADS | QWEN_WINDOW),
    "qwen3": ("qwen3", HEADS | WINDOW),
    "qwen3-window": ("qwen3", QWEN_WINDOW | {"attention_bias": True}),
    "gpt2": ("gpt2", {}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 32}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox-serial": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "mixtral": ("mixtral", HEADS | WINDOW),
    "qwen3_moe": ("qwen3_moe", {"moe_intermediate_size": 32}),
    "qwen3_moe-dense": ("qwen3_moe", {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "qwen3_moe-step": (
        "qwen3_moe",
        {"decoder_sparse_step": 2, "use_sliding_window": True} | WINDOW,
    ),
    "gpt_oss": ("gpt_oss", HEADS | WINDOW | {"swiglu_limit": 1.0}),
}


def save(folder, kind, changes=(), dtype=torch.float32, **options):
    """A tiny model whose every parameter is random, so that a bias or a norm cannot go missing."""
    config = transformers.AutoConfig.for_model(kind, **tiny.MODELS["ForCausalLM"][kind] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(name.endswith("weight") and parameter.ndim == 1, 0.15)
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def their_logits(folder, tokens=TOKENS, **options):
    """In float32. compressed-tensors unpacks to bfloat16 at the first call, before the cast."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", **options
    )
    with torch.no_grad():
        model(torch.tensor(tokens[:1, :2]))
        return torch.nn.Module.float(model)(torch.tensor(tokens)).logits.numpy()


def assert_same_logits(folder, tokens=TOKENS):
    expected = their_logits(folder, tokens)
    atol = TOLERANCE * np.abs(expected).max()
    np.testing.assert_allclose(models.load(folder)(tokens), expected, atol=atol, rtol=0)


def assert_same_logits_in_most_windows(folder):
    """A last bit may tip an activation's rounding, and so change the rest of its window."""
    tokens = TOKENS.reshape(12, 4)
    expected = their_logits(folder, tokens)
    errors = np.abs(models.load(folder)(tokens) - expected).max((1, 2))
    assert np.sum(errors < TOLERANCE * np.abs(expected).max()) >= 9


def test_every_family_that_runs_has_a_case():
    assert set(RUNNABLE) <= set(CASES)


@pytest.mark.parametrize("case", [quick_if(case == "gpt_oss", case) for case in CASES])
def test_logits(case, tmp_path):
    assert_same_logits(save(tmp_path, *CASES[case]))


@pytest.mark.exhaustive
def test_a_window_that_spans_blocks_of_queries(tmp_path):
    folder = save(tmp_path, "gpt_oss", HEADS | {"sliding_window": 150})
    assert_same_logits(folder, np.random.default_rng(0).integers(0, 128, (1, 300)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("original", [False, True])
def test_experts_stacked_and_one_by_one(original, tmp_path):
    assert_same_logits(save(tmp_path, *CASES["qwen3_moe"], save_original_format=original))


@pytest.mark.parametrize("kind", RUNNABLE)
def test_what_a_configuration_leaves_out_has_the_default_of_transformers(kind):
    sizes = {"vocab_size": 8, "hidden_size": 1024, "num_attention_heads": 32}
    sizes |= {"num_hidden_layers": 30, "intermediate_size": 4096, "max_position_embeddings": 1024}
    whole = json.loads(transformers.AutoConfig.for_model(kind, **sizes).to_json_string())
    assert models.Architecture.of(whole) == models.Architecture.of(sizes | {"model_type": kind})


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "EleutherAI/pythia-70m"]
)
def test_published_models(name):
    text, theirs = topics["assignment"], transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer_of(name)(text)[:64]
    assert tokens == theirs.encode(text, add_special_tokens=False)[:64]
    expected = their_logits(name, np.array([tokens]), dtype=torch.float32)
    atol = 1e-4 * np.abs(expected).max()
    np.testing.assert_allclose(models.stream(name)([tokens]), expected, atol=atol, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case, format, activations",
    [
        ("llama", "mxfp4", "mxfp4"),
        ("llama", "mxfp6_e2m3", "mxfp8"),
        ("qwen3_moe", "mxfp4", False),
        ("gpt_oss", "mxfp4", False),
    ],
)
def test_converted_folders(case, format, activations, tmp_path):
    """MX values are exact in bfloat16, so these differ by the order of their sums alone."""
    plain = save(tmp_path / "plain", *CASES[case], dtype=torch.bfloat16)
    checkpoint.convert(plain, packed := tmp_path / "packed", format, activations=activations)
    layer = models.stream(packed).layers[0]
    assert layer.linear(*layer.groups[3].paths).kernel[...].format.name == format
    assert_same_logits_in_most_windows(packed)


@pytest.mark.exhaustive
def test_nvfp4_activations_under_their_static_scales(tmp_path):
    """Powers of two for tensor scales keep the weights exact in bfloat16. Some inputs clip."""
    plain = checkpoint.load(save(tmp_path / "plain", *CASES["llama"], dtype=torch.bfloat16))
    tensors, quantizer = dict(plain), mx.Quantizer("nvfp4", tensor_scale=2.0**-11)
    for name in filter(lambda name: name.endswith("_proj.weight"), plain):
        tensors[name] = mx.quantize(plain[name], quantizer)
        tensors[name.replace("weight", "input_global_scale")] = np.float32([700 + ("mlp" in name)])
    checkpoint.save(packed := tmp_path / "packed", tensors, base=plain.path, activations=True)
    assert_same_logits_in_most_windows(packed)
