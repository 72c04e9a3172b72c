"""Make an installed folder run anywhere, by copying the toolchain's libraries into its lib/.

Usage: bundle.py TOOLCHAIN_PREFIX FOLDER
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

# A process must have only one of each of these. The others get names of their own, so that they
# neither replace nor give way to those that Python has loaded.
RUNTIMES = ("libstdc++", "libgcc_s")
HEADER_PACKAGES = {"cli11", "cpp-httplib", "libboost-headers", "nlohmann_json", "xxhash"}


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def copy_licenses(prefix: Path, libraries: list[str], folder: Path) -> None:
    for path in prefix.glob("conda-meta/*.json"):
        package = json.loads(path.read_text())
        used = any(f"lib/{name}" in package["files"] for name in libraries)
        texts = Path(package["extracted_package_dir"]) / "info/licenses"
        if (used or package["name"] in HEADER_PACKAGES) and texts.is_dir():
            shutil.copytree(texts, folder / package["name"])
    shutil.copytree(prefix / "share/licenses/libstdc++", folder / "gcc")
    (folder / "xgrammar").mkdir()
    for name in ("LICENSE", "NOTICE"):
        shutil.copy(prefix / "src/xgrammar" / name, folder / "xgrammar")


def main(prefix: Path, folder: Path) -> None:
    own = [*folder.glob("bin/*"), *folder.glob("*.so")]
    needed = re.findall(r"(\S+) => (/.*) \(0x", run("ldd", *own))
    sources = {name: path for name, path in needed if Path(path).resolve().is_relative_to(prefix)}
    names = {name: name if name.startswith(RUNTIMES) else f"treadle-{name}" for name in sources}
    lib = folder / "lib"
    lib.mkdir()
    copies = [Path(shutil.copy(path, lib / names[name])) for name, path in sources.items()]

    for file in own + copies:
        run(prefix / f"bin/{platform.machine()}-conda-linux-gnu-strip", "--strip-unneeded", file)
        if file in copies:
            run("patchelf", "--set-soname", file.name, file)
        renames = [word for pair in names.items() for word in ("--replace-needed", *pair)]
        run("patchelf", *renames, file)
        run("patchelf", "--set-rpath", f"$ORIGIN/{os.path.relpath(lib, file.parent)}", file)
        # OpenSSL and ncurses would look for their settings under the prefix, which may by then be
        # anyone's folder.
        old = bytes(prefix)
        file.write_bytes(file.read_bytes().replace(old, b"/usr".ljust(len(old), b"/")))
    copy_licenses(prefix, list(sources), folder / "licenses")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
