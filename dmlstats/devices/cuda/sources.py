"""The kernels' source, as a compiler gets it. This needs neither CuPy nor a GPU."""

import re
from importlib.resources import files

THREADS = 256
# Leaves a thread 128 registers.
BLOCKS_PER_SM = 2
OPTIONS = ("--std=c++17",)

_DIRECTORY = files("dmlstats._kernels")
# The file that defines each kernel instance. A file lists its own in a line "// Instances: a b".
INSTANCES = {
    instance: file.name
    for file in sorted(_DIRECTORY.iterdir(), key=lambda file: file.name)
    if file.name.endswith(".cu")
    for line in re.findall(r"^// Instances: (.*)", file.read_text("utf-8"), re.MULTILINE)
    for instance in line.split()
}


def _list_files(file_name: str) -> list[str]:
    """Return a kernel's file after its headers. A line "// Headers: a b" names further ones."""
    text = (_DIRECTORY / file_name).read_text("utf-8")
    headers = " ".join(re.findall(r"^// Headers: (.*)", text, re.MULTILINE)).split()
    return ["intrinsics.cuh", "loader.cuh", *headers, file_name]


def get_source(instance: str) -> str:
    """Return all the source that an instance needs. It has no #include."""
    sections = [
        f"[[maybe_unused]] constexpr int THREADS = {THREADS}, BLOCKS_PER_SM = {BLOCKS_PER_SM};"
    ]
    for name in _list_files(INSTANCES[instance]):
        sections += [f'#line 1 "{name}"', (_DIRECTORY / name).read_text("utf-8")]
    return "\n".join(sections)
