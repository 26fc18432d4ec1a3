"""Finds the settings in a user's modules and flags, which a fresh import on a worker would reset."""

import argparse
import contextlib
import dataclasses
import enum
import os
import pickle
import sys
import types
from typing import Any

import numpy as np

_SCALARS = (type(None), int, float, complex, str, bytes, range, os.PathLike, enum.Enum, np.generic)
_BYTES_MAX = 1 << 20  # larger values are data, which the import is left to load
_ITEMS_MAX = 100_000


def settings(module: types.ModuleType) -> dict[str, bytes]:
    """A pickle of each public global that is plain data. Private ones are often flags of lazily loaded state."""
    found = {}
    for name, value in list(vars(module).items()):
        if not name.startswith("_") and _is_plain(value):
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError, RecursionError):
                if len(pickled := pickle.dumps(value)) <= _BYTES_MAX:
                    found[name] = pickled
    return found


def _is_plain(value: Any) -> bool:
    todo = [value]
    for _ in range(_ITEMS_MAX):
        if not todo:
            return True
        item = todo.pop()
        if type(item).__module__ in ("__main__", "__mp_main__"):
            return False  # a worker could not import its class
        if isinstance(item, dict):
            todo += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset):
            todo += item
        elif isinstance(item, argparse.Namespace | types.SimpleNamespace):
            todo += vars(item).values()
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            todo += [getattr(item, field.name, None) for field in dataclasses.fields(item)]
        elif isinstance(item, np.ndarray):
            if item.dtype.hasobject or item.nbytes > _BYTES_MAX:
                return False
        elif not isinstance(item, _SCALARS):
            return False
    return False


def flag_values() -> dict[str, Any]:
    """The program's parsed absl flags, without those that set up absl and TensorFlow themselves."""
    absl = sys.modules.get("absl.flags")
    if absl is None or not absl.FLAGS.is_parsed():
        return {}
    by_module = absl.FLAGS.flags_by_module_dict().items()
    theirs = {id(flag) for module, flags in by_module if module.startswith(("absl.", "tensorflow.")) for flag in flags}
    return {name: absl.FLAGS[name].value for name in absl.FLAGS if id(absl.FLAGS[name]) not in theirs}
