"""Acts on a module once it is imported, for those that we must not import ourselves.

`measure` runs this file without the package, so it imports nothing of ours.
"""

import importlib.machinery
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

Action = Callable[[Any], object]

_UNFINISHED = "_initializing"  # The flag that importlib keeps on a spec while its module runs.


class _Finder:
    def __init__(self) -> None:
        self.actions: defaultdict[str, list[Action]] = defaultdict(list)
        self.before_each: Callable[[], None] = lambda: None

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        self.before_each()
        spec: Any = name in self.actions and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            for action in self.actions[name]:
                action(module)

        spec.loader.exec_module = execute_and_act
        return spec


_finder = _Finder()


def _when_finished(module: ModuleType, action: Action) -> None:
    """Under `run`, a library's own `import torch` is what imports us."""
    spec: Any = module.__spec__
    if not getattr(spec, _UNFINISHED, False):
        action(module)
        return

    class Watched(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == _UNFINISHED and not value and spec.name in sys.modules:  # Or it has failed.
                action(module)

    spec.__class__ = Watched


def before_each_import(action: Callable[[], None]) -> None:
    """On whichever thread imports, once `on_import` has been called."""
    _finder.before_each = action


def on_import(name: str, action: Action) -> None:
    """Calls `action` with the module: now, if it has been imported."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.actions[name].append(action)
    if module := sys.modules.get(name):
        _when_finished(module, action)
