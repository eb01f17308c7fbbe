"""The built-in stages of a `Quantizer`, as objects. Each is called as a function of your own is.

- A scale rule maps `(blocks, format)` to the scale wanted for each block. `blocks` is finite
  float32 `[..., values in a block]`, already over any tensor scale.
- A rounding maps `(scaled, element)` to the element for each value, which is over its scales.
- A gradient maps `(scaled, element)` to the factor on each value's derivative.

`SCALE_RULES`, `ROUNDINGS` and `GRADIENTS` hold them by name. The classes are those with settings.

Examples:
    >>> import jax.numpy as jnp, mxjax as mx
    >>> from mxjax import stages
    >>> print(stages.SCALE_RULES["floor"](jnp.array([[1.0, 13.0]]), mx.Format("e2m1")))
    [2.]
    >>> mx.Quantizer("nvfp4", stages.MsEden(run=64), gradient=stages.SmoothStep(k=3))
    Quantizer('nvfp4', scale_rule=MsEden(run=64), gradient=SmoothStep(k=3, limit=3))
"""

from mxjax._src.quantize.gradients import GRADIENTS, LearnedStep, SmoothStep
from mxjax._src.quantize.roundings import ROUNDINGS
from mxjax._src.quantize.rules import SCALE_RULES
from mxjax._src.quantize.rules.like import Like
from mxjax._src.quantize.rules.ms_eden import MsEden

__all__ = ["GRADIENTS", "ROUNDINGS", "SCALE_RULES", "LearnedStep", "Like", "MsEden", "SmoothStep"]
