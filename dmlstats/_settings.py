"""The library's settings: Dask's own configuration, under the key `dmlstats`."""

from importlib.resources import files
from typing import Any

import dask.config
import yaml

dask.config.update_defaults(yaml.safe_load((files("dmlstats") / "dmlstats.yaml").read_text()))


def get_setting(name: str) -> Any:
    """Return the current value of one key of dmlstats.yaml."""
    return dask.config.get(f"dmlstats.{name}")


def get_boolean_setting(name: str) -> bool | None:
    """Return a setting that is True, False or "auto", which gives None."""
    value = get_setting(name)
    if (text := str(value).lower()) not in ("auto", "true", "false"):
        raise ValueError(f"dmlstats.{name} must be 'auto', True or False, got {value!r}.")
    return None if text == "auto" else text == "true"
