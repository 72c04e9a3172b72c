"""Make a conda-forge prefix hold exactly the packages in the given lists.

Usage: install_packages.py PREFIX LIST...
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


def read_specs(lists: list[str]) -> list[str]:
    lines = (line.strip() for path in lists for line in Path(path).read_text().splitlines())
    return [line for line in lines if line and not line.startswith("#")]


async def main(prefix: str, lists: list[str]) -> None:
    records = await solve(
        ["conda-forge"], read_specs(lists), virtual_packages=VirtualPackage.detect()
    )
    await install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
    os._exit(0)  # rattler's worker threads can abort while the interpreter shuts down.
