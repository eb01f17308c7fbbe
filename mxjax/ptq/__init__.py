"""Quantising a trained model with the help of typical inputs: GPTQ, and mixed precision."""

from mxjax.ptq.calibrating import Report, calibrate
from mxjax.ptq.converting import convert
from mxjax.ptq.fitting import Settings
from mxjax.ptq.mixing import Sensitivity, sensitivity

__all__ = ["Report", "Sensitivity", "Settings", "calibrate", "convert", "sensitivity"]
