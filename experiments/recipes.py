"""Every published recipe, and each way to add products, as the experiments name them."""

from typing import Any

import mxjax as mx

RECIPES = {
    "mxfp8": mx.recipes.mxfp8(),
    "ocp(mxfp4)": mx.recipes.ocp("mxfp4"),
    "qat(mxfp4, mxfp4)": mx.recipes.qat("mxfp4", "mxfp4"),
    "nvfp4": mx.recipes.nvfp4(),
    "mxfp4_amd": mx.recipes.mxfp4_amd(),
    "mxfp4_tseng": mx.recipes.mxfp4_tseng(),
    "quartet": mx.recipes.quartet(),
    "quartet(stochastic)": mx.recipes.quartet("stochastic"),
    "quartet2": mx.recipes.quartet2(),
    "tetrajet": mx.recipes.tetrajet(),
}


def arithmetic(device: str) -> Any:
    """The `hardware=` that a name in the results stands for."""
    promoted = mx.hardware.Kernel("hopper", promote_every=128)
    return {"backend": None, promoted.name: promoted}.get(device, device)
