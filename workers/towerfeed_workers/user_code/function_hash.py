"""Hashes a stage's function for `cache()`, so that every process gets the same hash, as it would not from a pickle.

A hash that changes without need costs only a cache miss. An object of an unknown type is therefore taken apart as
pickle would take it apart.
"""

import copyreg
import hashlib
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from towerfeed_protos.functions import tokenisers

_DEPTH_MAX = 64
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")

# Stands for the variables and packages of this process's job, if it has its own. Any function may depend on them.
environment = ""


def function_hash(function: object) -> str:
    """Returns a hash that changes with the user's code that the function reaches, and the values that it uses."""
    return hashlib.sha256((environment + ascii(_describe(function, ()))).encode()).hexdigest()


def _describe(value: Any, path: tuple[int, ...]) -> object:
    """Reduces a value to nested plain data. `path` has the ids of its holders, since a function may refer to itself."""
    if type(value) in (str, bytes, int, float, complex, bool, type(None)):
        return value
    if id(value) in path or len(path) > _DEPTH_MAX:
        return ...
    try:
        parts = list(_parts(value))
    except Exception:  # a lock or a handle, which does not affect the output
        parts = []
    described = [_describe(part, (*path, id(value))) for part in parts]
    return type(value).__name__, sorted(described, key=ascii) if isinstance(value, set | frozenset) else described


def _parts(value: Any) -> Iterator[object]:
    """Yields the values that decide how this one behaves."""
    if isinstance(value, np.ndarray):
        yield from (str(value.dtype), value.shape)
        yield from value.flat if value.dtype.hasobject else [hashlib.sha256(value.tobytes()).digest()]
    elif isinstance(value, tuple | list | set | frozenset):
        yield getattr(value, "_fields", None)
        yield from value
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, type):
        yield value.__name__  # cloudpickle loses the qualified one
        if _is_users_class(value):
            yield value.__bases__
            yield [(name, one) for name, one in sorted(vars(value).items()) if _may_matter(name, one)]
        else:
            yield value.__module__
    else:
        yield from _object_parts(value)


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    """Yields the code, globals and closure of a user's function. A library's function is known by its name."""
    if _is_users(function):
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__, vars(function))
        names = list(_names(function.__code__))
        named = [*map(_contents, function.__closure__ or ()), *map(function.__globals__.get, names)]
        yield from named
        for module in (one for one in named if isinstance(one, types.ModuleType)):
            if not getattr(module, "__file__", "<frozen").startswith(_INSTALLED):
                yield [vars(module).get(name) for name in names]
        return
    yield from (function.__module__, function.__qualname__)
    if hasattr(function, "__wrapped__"):
        yield function.__wrapped__
    else:
        yield from map(_contents, function.__closure__ or ())


def _object_parts(value: Any) -> Iterator[object]:
    yield type(value)
    yield from tokenisers.switches(value).items()
    if hasattr(value, "__wrapped__"):  # a tf.function, an lru_cache, a staticmethod
        yield value.__wrapped__
    elif isinstance(value, property):
        yield value.fget
    elif hasattr(value, "get_config") and hasattr(value, "weights"):  # Keras numbers its names in each process
        yield from ({**value.get_config(), "name": None}, value.weights)
    elif type(value).__name__.endswith("HashTable"):
        keys, values = (tensor.numpy() for tensor in value.export())
        yield from (np.sort(keys), values[np.argsort(keys)], value.default_value)
    elif hasattr(value, "numpy") and hasattr(value, "shape"):
        yield np.asarray(value.numpy())
    else:
        reduced = reduce(value) if (reduce := copyreg.dispatch_table.get(type(value))) else value.__reduce_ex__(4)
        yield from [reduced] if isinstance(reduced, str) else (*reduced[:3], *(list(i or ()) for i in reduced[3:5]))


def _is_users(value: object) -> bool:
    """Returns whether the value is a function from the user's own files, and not from an installed package."""
    code = getattr(getattr(value, "__wrapped__", value), "__code__", None)
    code = value.__code__ if isinstance(value, types.FunctionType) else code
    return isinstance(code, types.CodeType) and not code.co_filename.startswith(_INSTALLED)


def _is_users_class(kind: type) -> bool:
    """Returns whether the user wrote this class, which may hold only settings and have no method."""
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__module__ == "__main__":  # it was pickled by value
        return True
    is_installed = (getattr(module, "__file__", None) or "<frozen").startswith(_INSTALLED)
    return not is_installed or any(map(_is_users, vars(kind).values()))


def _may_matter(name: str, value: object) -> bool:
    """Returns whether a class's attribute is public, the user's code or a private constant."""
    is_constant = not name.endswith("_") and isinstance(value, str | bytes | int | float | tuple)
    return name[0] != "_" or _is_users(value) or is_constant


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
