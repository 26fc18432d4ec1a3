"""Says how to pickle the TensorFlow objects that hold resources of the process which made them."""

import functools
import sys
from typing import Any


def reduce(value: Any) -> Any:
    """What `__reduce__` would give, or NotImplemented for any other object."""
    tf = sys.modules.get("tensorflow")
    if tf is None or not type(value).__module__.startswith("tensorflow."):
        return NotImplemented
    if isinstance(value, tf.types.experimental.PolymorphicFunction):  # its traces stay behind
        return functools.partial(tf.function, input_signature=value.input_signature), (value.python_function,)
    if isinstance(value, tf.lookup.StaticHashTable) and tf.executing_eagerly():
        keys, values = value.export()
        return tf.lookup.StaticHashTable, (
            _Call(tf.lookup.KeyValueTensorInitializer, keys, values),
            value._default_value,
        )
    return NotImplemented


def behaves_as_v1() -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and not isinstance(tf.TensorShape([1])[0], int)


class _Call:
    """Is unpickled as the result of the call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return self._reduced
