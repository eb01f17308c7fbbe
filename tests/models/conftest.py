import pytest


@pytest.fixture(autouse=True)
def flax_is_not_strict(standard_promotion):
    """Its norms and biases promote ranks."""
