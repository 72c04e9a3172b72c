"""scikit-build-core, run with the toolchain that `./run` installs."""

import os
import subprocess
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist

__all__ = ["build_sdist", "build_wheel"]

# What pip sets for this build would mislead the pip that installs the toolchain.
FROM_PIP = ("PYTHONPATH", "PEP517_", "_PYPROJECT_HOOKS_", "PIP_BUILD_TRACKER")


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    outside = {name: value for name, value in os.environ.items() if not name.startswith(FROM_PIP)}
    listing = subprocess.check_output(["bash", "run", "environment"], env=outside, text=True)
    os.environ.update(dict(line.split("=", 1) for line in listing.splitlines()))
    return str(build.build_wheel(wheel_directory, config_settings, metadata_directory))
