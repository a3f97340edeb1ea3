"""The pages that MkDocs generates: the API reference, and the data sets' credits."""

import json
import re
from collections.abc import Iterator
from inspect import getdoc, isclass, ismodule
from itertools import starmap
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File, Files

import dmlstats

CREDITS = Path(__file__).parents[1] / "datasets"


def get_public_modules(package: ModuleType = dmlstats) -> list[ModuleType]:
    children = filter(ismodule, (getattr(package, name) for name in package.__all__))
    return [package, *(module for child in children for module in get_public_modules(child))]


def iterate_exports(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Yield the import path and the object of each public function and class in `module`."""
    for name in module.__all__:
        export = getattr(module, name)
        if not ismodule(export):
            # The top-level package imports lazily, which static analysis cannot follow.
            module_name = export.__module__ if module is dmlstats else module.__name__
            yield f"{module_name}.{name}", export


def get_public_members(export: Any) -> list[str]:
    """Return the public names that a class and its bases in this package define."""
    bases = export.__mro__ if isclass(export) else ()
    # The kernel methods of `Device` are internal.
    pattern = r"dmlstats(?!\.devices\.kernel_api)"
    names = {name for base in bases if re.match(pattern, base.__module__) for name in vars(base)}
    # scikit-learn injects its `set_*_request` methods in each subclass.
    return sorted(
        name for name in names if not re.fullmatch(r"_.*|set_.*_request|plan_blocks", name)
    )


def format_entry(path: str, export: Any) -> str:
    options: dict[str, Any] = {"members": get_public_members(export)}
    if isclass(export) and getattr(export.__init__, "__module__", "").startswith("sklearn"):
        # Static analysis does not see the parameters of a constructor from scikit-learn.
        options["docstring_options"] = {"warn_unknown_params": False}
    return f"::: {path}\n    options: {json.dumps(options)}"


def on_config(config: Any) -> None:
    pages = [{module.__name__: f"api/{module.__name__}.md"} for module in get_public_modules()]
    config.nav.append({"API reference": pages})


def on_files(files: Files, config: Any) -> None:
    for module in get_public_modules():
        entries = starmap(format_entry, iterate_exports(module))
        content = "\n\n".join([f"# {module.__name__}", getdoc(module), *entries])
        files.append(File.generated(config, f"api/{module.__name__}.md", content=content))
    for path in CREDITS.glob("*.md"):
        files.append(File.generated(config, f"credits/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point the links that work in a checkout at the site's copies."""
    return markdown.replace("](../datasets/", "](credits/")


def on_post_build(config: Any) -> None:
    """Warn, which fails the build, of each public name that the reference lacks."""
    for module in get_public_modules():
        page = Path(config.site_dir, "api", f"{module.__name__}.html").read_text("utf-8")
        for path, export in iterate_exports(module):
            for anchor in path, *(f"{path}.{name}" for name in get_public_members(export)):
                if f'id="{anchor}"' not in page:
                    get_plugin_logger("reference").warning("%s is not in its page.", anchor)
