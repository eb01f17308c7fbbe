import gc
import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


def pytest_configure(config):
    """Most of a test's time goes to compiling, so all workers and subprocesses share the results.

    The key is the whole program and the compiler's version. `pytest --cache-clear` empties it.
    """
    settings = {
        "jax_compilation_cache_dir": str(config.rootpath / ".pytest_cache/d/jax"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


def pytest_collection_finish():
    """Tracing makes so many objects that Python would keep searching the imported ones too."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def standard_promotion(strict_promotion):
    """For tests of Flax and of plain JAX functions, which are not strict themselves."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled function keeps memory mappings, and Linux allows a process only 65,530."""
    yield
    jax.clear_caches()
