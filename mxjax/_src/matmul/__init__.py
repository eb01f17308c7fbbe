"""The scaled matmul, from operands to the backend or a matrix unit."""
