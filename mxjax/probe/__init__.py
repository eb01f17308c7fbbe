"""Measures how a matrix unit adds, and turns that into a verified `mxjax.hardware.Model`."""

from mxjax.probe.capture import make
from mxjax.probe.fitting import Unexplained, check, fit, identify
from mxjax.probe.report import Report

__all__ = ["Report", "Unexplained", "check", "fit", "identify", "make"]
