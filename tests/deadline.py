"""`pytest --seconds N`, for a machine that is too slow to run everything in the time that it has.

Tests that would start later are skipped. The commit orders the files, so that others are left out
each time.
"""

import hashlib
import subprocess
import time

import pytest

STARTED = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, help="skip the tests that would start after so long")


def pytest_collection_modifyitems(config, items):
    if config.getoption("seconds") is not None:
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=config.rootpath)
        items.sort(key=lambda item: hashlib.sha256(commit + bytes(item.path)).digest())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    seconds = item.config.getoption("seconds")
    if seconds is not None and time.monotonic() - STARTED > seconds:
        pytest.skip("out of time")
