"""What `load` takes, what it refuses, and how it quantises a checkpoint's activations."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import mxjax as mx
from mxjax import checkpoint, models
from mxjax._src.families import FAMILIES
from mxjax.models.architecture import RUNNABLE
from mxjax.models.served import Server
from tests.models import folders
from tests.models.folders import LLAMA, MIXTRAL, TOKENS
from tests.support import VECTORS, needs_vectors, normal

UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"model_type": "gemma2"}, "model_type is 'gemma2'.*one of: llama"),
        ({"model_type": None}, "model_type is None"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor is None"),
        ({"rope_parameters": {"full_attention": {}}}, "one set for all layers"),
        ({"rope_scaling": [1]}, r"rope_scaling is \[1\]"),
        ({"head_dim": 7}, "7 of a head's 7"),
        ({"is_causal": False}, "is_causal is False"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
    ],
)
def test_a_setting_that_cannot_run_is_refused_by_name(changes, named):
    with pytest.raises(ValueError, match=named):
        models.Architecture.of(LLAMA | changes)


@pytest.mark.parametrize("kind", RUNNABLE)
def test_the_wiring_has_the_familys_linear_layers(kind):
    family = FAMILIES[kind]
    groups = (*family.wiring.groups[: 2 if kind == "mixtral" else 4], *family.wiring.experts)
    names = {path.rpartition(".")[2] for group in groups for path in group} - {"gate_up_proj"}
    assert names == set(family.linear) - {"q_attn"}


@pytest.mark.parametrize(
    "changes, named",
    [
        ({f"{UP}.weight": None}, f"lacks '{UP}.weight'"),
        ({f"{UP}.weight": normal(64, 96)}, r"has the shape \(64, 96\)"),
        ({f"{UP}.bias": normal(96)}, f"does not explain, such as '{UP}.bias'"),
        ({"lm_head.weight": None}, "lacks 'lm_head.weight'"),
        ({f"{UP}.weight": np.ones((96, 64), np.int8)}, "holds no floats"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(changes, named, llama):
    folders.change_tensors(llama, changes)
    with pytest.raises(ValueError, match=named):
        models.stream(llama)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"weights": "mxfp5"}, "Unknown format"),
        ({"weights": "mxfp4", "exclude": "layers.7"}, "matches no layer"),
        ({"exclude": "layers.0"}, "exclude applies to"),
        ({"weights": "mxfp4", "activations": "mxfp4", "hardware": "ada"}, "cannot multiply"),
        ({"hardware": "gfx950"}, "quantises nothing"),
        ({"weights": mx.Quantizer("mxfp4", rounding="stochastic")}, "needs a seed"),
        ({"dtype": np.int32}, "dtype must be"),
    ],
)
def test_options_that_cannot_apply(options, message, llama):
    with pytest.raises(ValueError, match=message):
        models.load(llama, **options)


def test_a_stored_head_that_differs_is_not_tied(llama):
    folders.change_config(llama, tie_word_embeddings=True)
    assert not models.stream(llama).architecture.tied
    embedding = checkpoint.load(llama)["model.embed_tokens.weight"]
    folders.change_tensors(llama, {"lm_head.weight": embedding})
    assert models.stream(llama).architecture.tied


def test_excluded_layers_have_no_recipe(llama):
    first, second = models.stream(llama, weights="mxfp8", exclude=["layers.0", "o_proj"]).layers
    assert not any(hasattr(x.self_attn.o_proj.dot_general, "recipe") for x in (first, second))
    assert not hasattr(first.mlp.up_proj.dot_general, "recipe")
    assert second.mlp.up_proj.dot_general.recipe.forward.rhs.format.name == "mxfp8_e4m3"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "config, format, target",
    [(LLAMA, "mxint8", None), (MIXTRAL, mx.Quantizer("nvfp4"), "vllm")],
    ids=["own-layout", "experts"],
)
def test_a_converted_folder_stays_packed_and_is_what_weights_gives(
    config, format, target, tmp_path
):
    plain, packed = folders.write(tmp_path / "plain", config), tmp_path / "packed"
    checkpoint.convert(plain, packed, format, target=target, exclude="o_proj")
    model = models.load(packed)
    assert isinstance(model.layers[1].self_attn.k_proj.kernel[...], mx.MXArray)
    expected = models.load(plain, weights=format, exclude="o_proj")(TOKENS)
    np.testing.assert_allclose(model(TOKENS), expected, atol=1e-4)
    with pytest.raises(ValueError, match="quantised already"):
        models.load(packed, weights="mxfp4")


def e4m3(x):
    return np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn)


@pytest.mark.exhaustive
@pytest.mark.parametrize("tiles", [False, True], ids=["modelopt", "tiles"])
def test_fp8_checkpoints_multiply_as_their_kernels_do(tiles, llama):
    codes, x = e4m3(100 * normal(96, 64)), normal(3, 64)
    if tiles:
        settings = {"quant_method": "fp8", "weight_block_size": [48, 32]}
        scales = {"weight_scale_inv": np.float32([[0.3, 0.5], [0.7, 1.1]])}
        weight_scale = np.kron(scales["weight_scale_inv"], np.ones((48, 32)))
        input_scale = np.abs(x).reshape(3, 2, 32).max(-1).repeat(32, -1) / 448
    else:
        settings, weight_scale, input_scale = {"quant_algo": "FP8"}, 0.3, 0.004
        scales = {"weight_scale": np.array(0.3, "f4"), "input_scale": np.array(0.004, "f4")}
    folders.change_tensors(llama, {f"{UP}.{k}": v for k, v in (scales | {"weight": codes}).items()})
    folders.change_config(llama, quantization_config=settings)
    linear = models.load(llama).layers[1].mlp.up_proj
    inputs = np.float64(e4m3(x / input_scale)) * input_scale
    assert isinstance(linear.kernel[...], mx.MXArray)
    np.testing.assert_allclose(linear(x), inputs @ (np.float64(codes) * weight_scale).T, atol=1e-3)


def served(folder, settings, weights="nvfp4", chosen=None, **tensors):
    save_file(
        {f"{UP}.{k}": np.float32([x]) for k, x in tensors.items()} | {"x": normal(1)},
        folder / "model.safetensors",
    )
    stored = checkpoint.load(folder)
    stored.config = {"quantization_config": settings}
    return Server(stored, FAMILIES["llama"]).inputs([UP], mx.Quantizer(weights).format, chosen)


def compressed(*groups):
    listed = {str(i): {"targets": [t], "input_activations": x} for i, (t, x) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": listed}


MXFP4 = {"type": "float", "num_bits": 4, "group_size": 32, "dynamic": True}
MXFP8, NVFP4 = MXFP4 | {"num_bits": 8}, MXFP4 | {"group_size": 16, "dynamic": "local"}
QUARK = {"dtype": "fp4", "group_size": 32, "is_dynamic": True, "scale_calculation_mode": "even"}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {UP: {"quant_algo": "W4A16_NVFP4"}}}
EVEN = mx.Quantizer("mxfp4", "even")


@pytest.mark.parametrize(
    "settings, tensors, expected",
    [
        (compressed(("Linear", None)), {}, (None, None)),
        (compressed(("Linear", MXFP4)), {}, (EVEN, None)),
        (compressed(("Linear", MXFP8), ("re:.*up_proj", MXFP4)), {}, (EVEN, None)),
        (compressed(("re:.*", MXFP8), (UP, MXFP4), ("other", None)), {}, (EVEN, None)),
        (compressed(("Linear", NVFP4)), {"input_global_scale": 4}, (mx.Quantizer("nvfp4"), 0.25)),
        ({"quant_algo": "NVFP4"}, {"input_scale": 4}, (mx.Quantizer("nvfp4"), 4)),
        ({"quant_algo": "W4A16_NVFP4"}, {"input_scale": 4}, (None, None)),
        (MIXED, {}, (None, None)),
        (
            {"quant_method": "quark", "global_quant_config": {"input_tensors": QUARK}},
            {},
            (EVEN, None),
        ),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 64]},
            {},
            (mx.Quantizer(mx.Format("e4m3", 64, "float32")), None),
        ),
        ({"quant_method": "mxfp4"}, {}, (None, None)),
    ],
)
def test_activations_are_as_the_configuration_says(settings, tensors, expected, tmp_path):
    assert served(tmp_path, settings, **tensors) == expected


@pytest.mark.parametrize(
    "settings, tensors, message",
    [
        (compressed(("Linear", MXFP8 | {"type": "int"})), {}, "'type': 'int'"),
        (compressed(("re:(", MXFP4)), {}, "malformed"),
        (compressed(("Linear", NVFP4)), {}, "lacks the static scale"),
        (compressed(("Linear", NVFP4)), {"input_global_scale": 0}, "not positive and finite"),
    ],
)
def test_activations_that_cannot_be_followed(settings, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        served(tmp_path, settings, **tensors)
    assert served(tmp_path, settings, chosen=False, **tensors) == (None, None)


def test_a_quantised_cache_is_mentioned(llama):
    (llama / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}})
    )
    with pytest.warns(UserWarning, match="quantised cache"):
        models.stream(llama)


@needs_vectors
def test_published_configurations_run_or_are_refused_by_name():
    taken = set()
    for file in VECTORS.glob("configs/*/config.json"):
        config = json.loads(file.read_text())
        if config.get("model_type") in RUNNABLE:
            assert models.Architecture.of(config).depth == config["num_hidden_layers"]
            taken.add(config["model_type"])
        else:
            with pytest.raises(ValueError, match="model_type"):
                models.Architecture.of(config)
    assert taken == {"llama", "qwen3", "qwen3_moe", "gpt_oss"}


@pytest.mark.exhaustive
def test_pytorch_is_not_needed(llama):
    script = (
        "import sys; from mxjax import models; models.load(sys.argv[1])([[1]]); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, llama], text=True).split()
    assert "flax" in loaded and not {"torch", "transformers"} & set(loaded)
