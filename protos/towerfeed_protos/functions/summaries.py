"""Sums up one value in a short text that changes when the value does. Of a large value it reads only a sample."""

import collections
import enum
import hashlib
import os
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from towerfeed_protos.functions import origins, tokenisers

SCALARS = (type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic, os.PathLike)
SEQUENCES = (list, tuple, collections.deque)
ITEMS_MAX = 2048
# Reading any other kind, such as a sharded tensor, might wait for the other ranks.
_TENSORS = {"EagerTensor", "MirroredVariable", "Parameter", "ResourceVariable", "Tensor"}
_VARIABLE_SIZE_MAX = 1 << 20
_CHARS_MAX = 64


def summary(value: Any) -> str:
    """Returns a text that is the same for equal values in any process. It leaves out the objects inside the value."""
    text = _describe(value)
    return text if len(text) <= _CHARS_MAX else hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def spread(size: int, count: int) -> range:
    """Returns up to `count` evenly spaced indexes below `size`."""
    return range(0, size, max(1, -(-size // count)))


def is_tensor(kind: type) -> bool:
    return kind.__name__ in _TENSORS and kind.__module__.partition(".")[0] in ("tensorflow", "torch")


def _describe(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, SCALARS):
        return _scalar(value)
    if issubclass(kind, SEQUENCES):
        base: Any = next(base for base in SEQUENCES if issubclass(kind, base))
        size = base.__len__(value)
        return f"{size} {_scalars(base.__getitem__(value, index) for index in spread(size, ITEMS_MAX))}"
    if issubclass(kind, collections.defaultdict):  # reading from one adds to it
        return kind.__name__
    if issubclass(kind, dict | set | frozenset):  # sorted, since the order of a set differs between processes
        items = dict.items(value) if issubclass(kind, dict) else ((item,) for item in value)
        return f"{len(value)} {sorted(map(_scalars, items)) if len(value) <= ITEMS_MAX else ''}"
    if kind is np.ndarray:  # and no memmap, which would be read from storage
        sample = value.flat[:: spread(value.size, ITEMS_MAX).step]
        return f"{value.shape} {_scalars(sample) if value.dtype.hasobject else sample.tobytes().hex()}"
    if is_tensor(kind):
        return _tensor(value)
    if switches := tokenisers.switches(value):
        return f"{kind.__name__} {switches}"
    if kind is types.FunctionType:
        code = value.__code__
        line = code.co_firstlineno if code.co_name == "<lambda>" else ""
        return f"{code.co_qualname}{line} of {os.path.basename(code.co_filename)}"
    if issubclass(kind, type | types.BuiltinFunctionType | types.ModuleType | np.ufunc):
        return str(value.__name__)
    return str(origins.attributes(value).get("__name__", kind.__name__))


def _scalar(value: Any) -> str:
    if isinstance(value, str | bytes):
        return f"{len(value)} {value[:ITEMS_MAX]!r}"
    return (
        value.name
        if isinstance(value, enum.Enum)
        else repr(os.fspath(value) if hasattr(value, "__fspath__") else value)
    )


def _scalars(values: Iterable[Any]) -> str:
    return ",".join(_scalar(value) if issubclass(type(value), SCALARS) else "" for value in values)


def _tensor(value: Any) -> str:
    if hasattr(value, "detach"):
        sample = value.detach().reshape(-1)[:: spread(value.numel(), ITEMS_MAX).step]
        return f"{tuple(value.shape)} {sample.tolist()}"
    is_small = value.shape.num_elements() <= _VARIABLE_SIZE_MAX
    return _describe(np.asarray(value.numpy())) if is_small else str(value.shape)
