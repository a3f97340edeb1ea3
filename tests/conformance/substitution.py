"""Makes scikit-learn's test modules import our objects. All other code imports the originals."""

import builtins
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from tests.conformance.suite import pair_public_objects

_replacements: dict[int, Any] = {}


class _ModuleProxy:
    def __init__(self, module: ModuleType) -> None:
        self.__wrapped__ = module

    def __getattr__(self, name: str) -> Any:
        return _substitute(getattr(self.__wrapped__, name))


def _substitute(value: Any) -> Any:
    if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "sklearn":
        return _ModuleProxy(value)
    return _replacements.get(id(value), value)


def install_import_hook(packages: Iterable[str]) -> None:
    """Replace the objects of `packages` by identity, so also where a private module has them."""
    for package in packages:
        pairs = pair_public_objects(package).values()
        _replacements.update((id(original), replacement) for original, replacement in pairs)
    import_original = builtins.__import__

    def import_substituted(name, globals=None, locals=None, fromlist=(), level=0):
        module = import_original(name, globals, locals, fromlist, level)
        importer = (globals or {}).get("__name__") or ""
        is_test = importer.startswith("sklearn.") and ".tests." in importer
        return _substitute(module) if is_test else module

    builtins.__import__ = import_substituted
