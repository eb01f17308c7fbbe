import pytest

from tests.models import folders


@pytest.fixture(autouse=True)
def flax_is_not_strict(standard_promotion):
    """Its norms and biases promote ranks."""


@pytest.fixture
def llama(tmp_path):
    return folders.write(tmp_path / "llama")


@pytest.fixture
def mixtral(tmp_path):
    return folders.write(tmp_path / "mixtral", folders.MIXTRAL)
