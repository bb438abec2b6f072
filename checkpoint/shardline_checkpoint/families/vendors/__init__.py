"""The native families, by model type. Each module here has a table of its own, `FAMILIES`."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules

from shardline_checkpoint.families.spec import Family

FAMILIES: Mapping[str, Family] = {
    name: family
    for module in iter_modules(__path__)
    for name, family in import_module(f"{__name__}.{module.name}").FAMILIES.items()
}
