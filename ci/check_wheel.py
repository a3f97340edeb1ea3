"""Check that a wheel holds all of the source tree's packages, and only under `dmlstats`.

Usage: python ci/check_wheel.py WHEEL CLEAN_CHECKOUT
"""

import sys
import tomllib
from pathlib import Path
from zipfile import ZipFile


def list_expected_files(checkout: Path) -> set[str]:
    """Return the path in the wheel of every file in the package directories, data included."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))
    return {
        Path(*package.split("."), file.relative_to(checkout / directory)).as_posix()
        for package, directory in project["tool"]["setuptools"]["package-dir"].items()
        for file in (checkout / directory).rglob("*")
        if file.is_file()
    }


def find_errors(wheel: Path, checkout: Path) -> list[str]:
    with ZipFile(wheel) as archive:
        actual = {name for name in archive.namelist() if ".dist-info/" not in name}
    missing = [f"missing from the wheel: {name}" for name in list_expected_files(checkout) - actual]
    unexpected = [
        f"outside dmlstats: {name}" for name in actual if not name.startswith("dmlstats/")
    ]
    return sorted(missing + unexpected)


if __name__ == "__main__":
    if errors := find_errors(Path(sys.argv[1]), Path(sys.argv[2])):
        sys.exit("\n".join(errors))
