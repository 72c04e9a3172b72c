"""Resources that a machine may lack. TREADLE_REQUIRE names those that it must have."""

import os
from pathlib import Path

import pytest


def skip_or_fail(resource, reason):
    """`resource` is cuda, data or hub."""
    if resource in os.environ.get("TREADLE_REQUIRE", "").split(","):
        pytest.fail(f"TREADLE_REQUIRE names {resource}, but {reason}")
    pytest.skip(reason)


def get_data_path(name):
    """A path in the directory of outside test material."""
    if "TREADLE_TEST_DATA" not in os.environ:
        skip_or_fail("data", "TREADLE_TEST_DATA is not set")
    return Path(os.environ["TREADLE_TEST_DATA"]) / name
