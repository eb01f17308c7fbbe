"""Finds the matmuls of a traced function, and runs it anew with others in their place."""
