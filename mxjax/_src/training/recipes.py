"""Published training recipes. Each runs its quantised matmuls on the `hardware` it is given."""

from mxjax._src.formats import Format
from mxjax._src.quantize.quantizer import Quantizer, Stage
from mxjax._src.training.hadamard import Hadamard
from mxjax._src.training.recipe import Matmul, Recipe, SideLike
from mxjax._src.units.devices import HardwareLike, Kernel, as_arithmetic
from mxjax._src.units.model import Model

TRANSFORMER_ENGINE_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


def ocp(format: SideLike = "mxfp8", *, hardware: HardwareLike = None) -> Recipe:
    """All six operands in one format, each quantised from the original tensor.

    Rouhani et al., "Microscaling Data Formats for Deep Learning", arXiv:2310.10537.
    """
    matmul = Matmul(format, format)
    return Recipe(matmul, matmul, matmul, hardware=hardware)


def mxfp8(*, hardware: HardwareLike = None) -> Recipe:
    """E4M3 throughout, gradients included, with scales rounded up so that nothing clips.

    Mishra et al., "Recipes for Pre-training LLMs with MXFP8", arXiv:2506.08027.
    """
    return ocp(Quantizer("mxfp8_e4m3", scale_rule="rceil"), hardware=hardware)


def qat(
    weights: SideLike,
    activations: SideLike = None,
    *,
    hardware: HardwareLike = None,
) -> Recipe:
    """Quantisation-aware training: the forward pass as deployed, and an unquantised backward pass.

    The gradients are those of `fake_quantize(x) @ fake_quantize(w)`. No token can change another's
    output: activations have a static tensor scale if given one, and otherwise one for each token.
    """
    forward = Matmul(activations, weights)
    return Recipe(forward, backward_from="forward", hardware=hardware).per_token()


def nvfp4(*, hardware: HardwareLike = None) -> Recipe:
    """NVIDIA's: weights in 16x16 tiles, gradients rounded stochastically, and wgrad transformed.

    "Pretraining Large Language Models with NVFP4", arXiv:2509.25149, with Transformer Engine's
    signs. The paper leaves about 15% of the layers, mostly the last, unquantised: use `exclude`.
    The activations' tensor scale spans all tokens; `.per_token()` gives each its own.
    """
    weights = Format("e2m1", (16, 16), "e4m3", tensor_scale=True)
    gradients = Quantizer("nvfp4", rounding="stochastic")
    return Recipe(
        forward=Matmul("nvfp4", weights),
        dgrad=Matmul(gradients, weights),
        wgrad=Matmul("nvfp4", gradients, transform=Hadamard(16, TRANSFORMER_ENGINE_SIGNS)),
        hardware=hardware,
    )


def deepseek(*, hardware: HardwareLike = None) -> Recipe:
    """E4M3 throughout, under float32 scales: weights in 128x128 tiles, and the rest in runs of 128.

    "DeepSeek-V3 Technical Report", arXiv:2412.19437, with DeepGEMM's blocks and promotion. The
    weight gradient requantises the activations that the forward pass stored. A model, such as
    `"hopper"`, runs as `Kernel(model, promote_every=128)`; a `Kernel` is taken as it is.
    """
    values, weights = (Format("e4m3", block, "float32") for block in (128, (128, 128)))
    if isinstance(device := as_arithmetic(hardware), Model):
        hardware = Kernel(device, promote_every=128)
    layer, wgrad = Matmul(values, weights), Matmul(values, values)
    return Recipe(layer, layer, wgrad, backward_from="forward", hardware=hardware)


def mxfp4_amd(
    gradient_rounding: Stage = "nearest_even", *, hardware: HardwareLike = None
) -> Recipe:
    """AMD's: weights in 32x32 tiles, "even" scales, and a Hadamard without signs on wgrad.

    arXiv:2605.09825. Only its abstract could be confirmed, which asks for a deterministic transform
    on wgrad. The tiles, the scale rule, the transform's size and the rounding are Primus-Turbo's.
    """
    values, weights = Quantizer("mxfp4", "even"), Quantizer(Format("e2m1", (32, 32)), "even")
    gradients = Quantizer("mxfp4", "even", gradient_rounding)
    return Recipe(
        forward=Matmul(values, weights),
        dgrad=Matmul(gradients, weights),
        wgrad=Matmul(values, gradients, transform=Hadamard(16)),
        hardware=hardware,
    )


def mxfp4_tseng(*, hardware: HardwareLike = None) -> Recipe:
    """An unquantised forward pass, and unbiased MXFP4 gradients behind a random transform.

    Tseng, Yu and Park, "Training LLMs with MXFP4", arXiv:2502.20586. The settings are those of the
    authors' code, and were not confirmed against the paper.
    """
    unbiased = Quantizer("mxfp4", rounding="stochastic", prescale=3 / 4)
    backward = Matmul(unbiased, unbiased, transform=Hadamard(64, "random"))
    return Recipe(dgrad=backward, wgrad=backward, hardware=hardware)


def quartet(
    backward_rounding: Stage = "nearest_even",
    scale_rule: Stage = "quest",
    *,
    hardware: HardwareLike = None,
) -> Recipe:
    """QuEST's clipped MXFP4 forward pass, requantised behind a random transform for the backward.

    Castro et al., "Quartet: Native FP4 Training Can Be Optimal for Large Language Models",
    arXiv:2505.14669. The revised paper rounds the backward operands to nearest; the first draft
    has `backward_rounding="stochastic"`. The scale rule could not be confirmed: `"quest"` is the
    formula in the authors' code, but only `"quest_nearest"` comes near the paper's error.
    """
    quest = Quantizer("mxfp4", scale_rule, gradient="clip")
    scaled = Quantizer("mxfp4", rounding=backward_rounding, prescale=3 / 4)
    backward = Matmul(scaled, scaled, transform=Hadamard(32, "random"))
    forward = Matmul(quest, quest, transform=Hadamard(32))
    return Recipe(forward, backward, backward, backward_from="forward", hardware=hardware)


def quartet2(*, hardware: HardwareLike = None) -> Recipe:
    """NVFP4 with four-over-six forward, requantised by MS-EDEN for the backward pass.

    "Quartet II", arXiv:2601.22813. Only its abstract could be confirmed; the settings are those of
    the authors' kernels, with transforms of 128 values.
    """
    nearest, eden = Quantizer("nvfp4", "four_over_six"), Quantizer("nvfp4", "ms_eden", run=128)
    backward = Matmul(eden, eden, transform=Hadamard(128, "random"))
    forward = Matmul(nearest, nearest)
    return Recipe(forward, backward, backward, backward_from="forward", hardware=hardware)


def tetrajet(*, hardware: HardwareLike = None) -> Recipe:
    """MXFP4 that never clips, requantised stochastically for the backward pass.

    Chen et al., "Oscillation-Reduced MXFP4 Training for Vision Transformers", arXiv:2502.20853. The
    settings are those of the authors' code, and were not confirmed against the paper. Q-EMA and
    Q-Ramping, which belong to the optimiser, are not included.
    """
    nearest, noisy = Quantizer("mxfp4", "rceil"), Quantizer("mxfp4", "rceil", "stochastic")
    forward, backward = Matmul(nearest, nearest), Matmul(noisy, noisy)
    return Recipe(forward, backward, backward, backward_from="forward", hardware=hardware)
