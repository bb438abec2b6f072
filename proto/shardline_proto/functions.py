"""A pipeline's function, which is imported in the router or in a process of its own."""

import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Function:
    path: Path
    name: str


def load_function(function: Function) -> Any:
    return getattr(_module(function.path), function.name)


@cache
def _module(path: Path) -> ModuleType:
    """Run once, however many pipelines it holds. It may import the modules beside it."""
    name = next(f"pipeline_{n}" for n in count() if f"pipeline_{n}" not in sys.modules)
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.append(str(path.parent))
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
