"""Quantised tensors, and the JAX primitives that make, read and multiply them."""
