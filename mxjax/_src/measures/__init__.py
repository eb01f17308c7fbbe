"""The parts of `mxjax.analysis` that need no Flax."""
