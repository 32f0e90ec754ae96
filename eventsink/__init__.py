"""eventsink is the flight recorder for AI agents."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventsink._api import *  # noqa: F403
else:

    def _read_api():
        """Return the module of each public name, by running `_api` with an import statement that loads nothing."""
        from importlib.util import find_spec
        from types import SimpleNamespace

        def note_import(module, _globals, _locals, names, _level):
            return SimpleNamespace(**dict.fromkeys(names, module))

        spec, modules = find_spec("eventsink._api"), {}
        exec(spec.loader.get_code(spec.name), {"__builtins__": {"__import__": note_import}}, modules)
        return {name: module for name, module in modules.items() if not name.startswith("_")}

    _MODULES = _read_api()
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'eventsink' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_MODULES[name]), name)
        return value

    def __dir__():
        return __all__
