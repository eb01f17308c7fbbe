"""Matmuls whose forward and backward passes are quantised by a recipe."""
