import importlib

import pytest


@pytest.fixture(scope="session")
def verbena(build):
    # The helpers can be imported only once this folder's tests have been collected.
    return importlib.import_module("inspect_helpers").Verbena(build)
