"""The names that pickles hold: public ones in a new pickle, and those that releases wrote.

A pickle names the module of each class and function in it. So each public package calls `publish`,
which makes that a name that will not move. The internal classes that such pickles reach have their
lasting names in the package's ``stored`` module.

Each ``formatN`` module has what one release wrote and today's code does not: `NAMES`, and the
migrations of state. Old names lead to lasting names, so moving a file changes nothing here.
"""

import importlib.util
import pkgutil
import sys
import types

from torchferry._formats import format1, format2


def publish(package: str) -> None:
    """Name the contents of `package` after it, and let them be found under their old names.

    Pickle imports a package before a module in it. So the old modules of an integration need not
    exist until the integration loads.
    """
    for owner in filter(None, map(sys.modules.get, (package, f"{package}.stored"))):
        for name in owner.__all__:
            _rename(getattr(owner, name), owner.__name__, name)
    for names in (format1.NAMES, format2.NAMES):
        for old, lasting in names.get(package, {}).items():
            module, name = old.split(":")
            # A class that is still there under this name must itself take the old state.
            vars(_module(f"{package}.{module}")).setdefault(name, pkgutil.resolve_name(lasting))


def _rename(value: object, module: str, name: str) -> None:
    if isinstance(value, type):
        # doctest skips a method whose module is not that of its class.
        for attribute, member in vars(value).items():
            if getattr(member, "__module__", None) == value.__module__:
                _rename(member, module, f"{name}.{attribute}")
    if isinstance(value, (type, types.FunctionType)):
        value.__module__, value.__qualname__ = module, name


def _module(name: str) -> types.ModuleType:
    """The module `name`, or an empty one in its place if it is gone."""
    if name not in sys.modules and importlib.util.find_spec(name) is None:
        sys.modules[name] = types.ModuleType(name)
    return importlib.import_module(name)
