"""Published training recipes. Each runs its quantised matmuls on the `hardware` it is given."""

from mxjax._src.formats import Format
from mxjax._src.quantize.quantizer import Quantizer, Stage
from mxjax._src.training.hadamard import Hadamard
from mxjax._src.training.recipe import Matmul, Recipe, SideLike
from mxjax._src.units.devices import HardwareLike, Kernel, as_arithmetic
from mxjax._src.units.model import Model

TRANSFORMER_ENGINE_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


def ocp(format: SideLike = "mxfp8", *, hardware: HardwareLike = None) -> Recipe:
    """Returns the recipe with all six operands in `format`, each quantised from the original.

    Rouhani et al., "Microscaling Data Formats for Deep Learning", arXiv:2310.10537.

    Raises:
        ValueError: If a name is unknown, or `hardware` cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.ocp("mxfp4").wgrad)
        mxfp4 x mxfp4
    """
    matmul = Matmul(format, format)
    return Recipe(matmul, matmul, matmul, hardware=hardware)


def mxfp8(*, hardware: HardwareLike = None) -> Recipe:
    """Returns E4M3 throughout, gradients included, with scales rounded up so that nothing clips.

    Mishra et al., "Recipes for Pre-training LLMs with MXFP8", arXiv:2506.08027, as Transformer
    Engine implements it.

    Raises:
        ValueError: If `hardware` is unknown, or cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.mxfp8().forward)
        mxfp8_e4m3 (rceil) x mxfp8_e4m3 (rceil)
    """
    return ocp(Quantizer("mxfp8_e4m3", scale_rule="rceil"), hardware=hardware)


def qat(
    weights: SideLike,
    activations: SideLike = None,
    *,
    hardware: HardwareLike = None,
) -> Recipe:
    """Returns quantisation-aware training: the forward pass as deployed, and a float backward pass.

    The gradients are those of `fake_quantize(x) @ fake_quantize(w)`. No token can change another's
    output: activations have a static tensor scale if given one, and otherwise one for each token.

    Raises:
        ValueError: If a name is unknown, or `hardware` cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.qat("mxfp4", "mxfp8").forward)
        mxfp8_e4m3 x mxfp4
    """
    forward = Matmul(activations, weights)
    return Recipe(forward, backward_from="forward", hardware=hardware).per_token()


def nvfp4(*, hardware: HardwareLike = None) -> Recipe:
    """Returns NVIDIA's recipe: weights in 16x16 tiles, stochastic gradients, and H16 on wgrad.

    "Pretraining Large Language Models with NVFP4", arXiv:2509.25149, with Transformer Engine's
    signs. The paper leaves about 15% of the layers, mostly the last, unquantised: use `exclude`.
    The activations' tensor scale spans all tokens; `.per_token()` gives each its own.

    Raises:
        ValueError: If `hardware` is unknown, or cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.nvfp4().wgrad)
        nvfp4 x nvfp4 (stochastic), H16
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
    """Returns E4M3 under float32 scales: weights in 128x128 tiles, and the rest in runs of 128.

    "DeepSeek-V3 Technical Report", arXiv:2412.19437, with DeepGEMM's blocks and promotion. The
    weight gradient requantises the activations that the forward pass stored. A model, such as
    `"hopper"`, runs as `Kernel(model, promote_every=128)`; a `Kernel` is taken as it is.

    Raises:
        ValueError: If `hardware` is unknown, or cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.deepseek(hardware="hopper").forward.hardware)
        hopper[promote_every=128] (silicon)
    """
    values, weights = (Format("e4m3", block, "float32") for block in (128, (128, 128)))
    if isinstance(device := as_arithmetic(hardware), Model):
        hardware = Kernel(device, promote_every=128)
    layer, wgrad = Matmul(values, weights), Matmul(values, values)
    return Recipe(layer, layer, wgrad, backward_from="forward", hardware=hardware)


def mxfp4_amd(
    gradient_rounding: Stage = "nearest_even", *, hardware: HardwareLike = None
) -> Recipe:
    """Returns AMD's recipe: weights in 32x32 tiles, "even" scales, and H16 without signs on wgrad.

    The deterministic transform is from arXiv:2605.09825. The tiles, the scale rule, the transform's
    size and the rounding are Primus-Turbo's defaults.

    Raises:
        ValueError: If a name is unknown, or `hardware` cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.mxfp4_amd().wgrad)
        mxfp4 (even) x mxfp4 (even), H16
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
    """Returns a float forward pass, and unbiased MXFP4 gradients behind a random H64.

    Backward operands are scaled by 3/4, so that nothing clips, and rounded stochastically. Tseng,
    Yu and Park, "Training LLMs with MXFP4", arXiv:2502.20586, with the settings of their code.

    Raises:
        ValueError: If `hardware` is unknown, or cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.mxfp4_tseng().dgrad.lhs)
        mxfp4 (stochastic, prescale=0.75)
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
    """Returns QuEST's clipped MXFP4 behind H32, requantised behind a random H32 going backward.

    Castro et al., "Quartet: Native FP4 Training Can Be Optimal for Large Language Models",
    arXiv:2505.14669.

    QuEST scales by a block's standard deviation, and ignores its mean. H32 turns the first channel
    of a run into that mean, so QuEST can erase an outlier in a channel that is a multiple of 32.
    `scale_rule="rceil"` keeps it.

    Args:
        backward_rounding: To nearest in the revised paper, and `"stochastic"` in its first draft.
        scale_rule: `"quest"` is the formula in the authors' code. `"quest_nearest"` rounds its
            logarithm to nearest, which halves the error and comes near the paper's.
        hardware: As in `Recipe`.

    Raises:
        ValueError: If a name is unknown, or `hardware` cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.quartet().forward)
        mxfp4 (quest, clip) x mxfp4 (quest, clip), H32
    """
    quest = Quantizer("mxfp4", scale_rule, gradient="clip")
    scaled = Quantizer("mxfp4", rounding=backward_rounding, prescale=3 / 4)
    backward = Matmul(scaled, scaled, transform=Hadamard(32, "random"))
    forward = Matmul(quest, quest, transform=Hadamard(32))
    return Recipe(forward, backward, backward, backward_from="forward", hardware=hardware)


def quartet2(*, hardware: HardwareLike = None) -> Recipe:
    """Returns NVFP4 with four-over-six, requantised by MS-EDEN behind a random H128 going backward.

    "Quartet II", arXiv:2601.22813, with the settings of the authors' kernels. The activations'
    tensor scale spans all tokens; `.per_token()` gives each its own.

    Raises:
        ValueError: If `hardware` is unknown, or cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.quartet2().dgrad)
        nvfp4 (ms_eden) x nvfp4 (ms_eden), random H128
    """
    nearest, eden = Quantizer("nvfp4", "four_over_six"), Quantizer("nvfp4", "ms_eden", run=128)
    backward = Matmul(eden, eden, transform=Hadamard(128, "random"))
    forward = Matmul(nearest, nearest)
    return Recipe(forward, backward, backward, backward_from="forward", hardware=hardware)


def tetrajet(*, hardware: HardwareLike = None) -> Recipe:
    """Returns MXFP4 that never clips, requantised stochastically for the backward pass.

    Chen et al., "Oscillation-Reduced MXFP4 Training for Vision Transformers", arXiv:2502.20853,
    with the settings of their code. Q-EMA and Q-Ramping belong to the optimiser, and are left out.

    Raises:
        ValueError: If `hardware` is unknown, or cannot multiply these operands.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.recipes.tetrajet().dgrad.lhs)
        mxfp4 (rceil, stochastic)
    """
    nearest, noisy = Quantizer("mxfp4", "rceil"), Quantizer("mxfp4", "rceil", "stochastic")
    forward, backward = Matmul(nearest, nearest), Matmul(noisy, noisy)
    return Recipe(forward, backward, backward, backward_from="forward", hardware=hardware)
