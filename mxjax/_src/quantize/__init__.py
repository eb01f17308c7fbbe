"""Quantised arrays, quantisers and their stages."""
