"""Benchmarks and experiments. Run each as `python -m experiments.NAME`."""
