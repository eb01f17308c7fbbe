import jax
import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="package")
def release_compiled_code():
    """These modules compile few functions, and the same ones, so they keep them until the end."""
    yield
    jax.clear_caches()
