"""Published training recipes. Each runs its quantised matmuls on the `hardware` it is given."""

from mxjax._hardware.devices import HardwareLike
from mxjax.ops.quantizer import Quantizer, QuantizerLike
from mxjax.training.recipe import Matmul, Recipe

__all__ = ["mxfp8", "ocp", "qat"]


def ocp(format: QuantizerLike = "mxfp8", *, hardware: HardwareLike = None) -> Recipe:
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
    weights: QuantizerLike | None,
    activations: QuantizerLike | None = None,
    *,
    hardware: HardwareLike = None,
) -> Recipe:
    """Quantisation-aware training: the forward pass as deployed, and an unquantised backward pass.

    The gradients are those of `fake_quantize(x) @ fake_quantize(w)`.
    """
    return Recipe(forward=Matmul(activations, weights), backward_from="forward", hardware=hardware)
