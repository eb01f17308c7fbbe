"""Tells whether a kernel's result is right, and if it is not, which mistake would give it.

Arrays may be NumPy's, JAX's or PyTorch's. The checks run in NumPy, so not under `jit`.
"""

from mxjax.testing.bounds import bound
from mxjax.testing.matmuls import assert_matmul, explain
from mxjax.testing.operands import certain_operands
from mxjax.testing.quantizers import assert_quantized, explain_quantized, matching_quantizers
from mxjax.testing.verdict import Verdict

__all__ = [
    "Verdict",
    "assert_matmul",
    "assert_quantized",
    "bound",
    "certain_operands",
    "explain",
    "explain_quantized",
    "matching_quantizers",
]
