"""Reads the settings of a Hugging Face tokeniser that keep a stream from being reproduced, or that its pickle loses.

A saved tokenizer.json can turn sampling and padding on unnoticed. Transformers sets the padding anew in each call.
"""

from typing import Any

SAMPLING = "a tokeniser's subword dropout or sampling"
_MODEL_SETTINGS = ("alpha", "dropout", "nbest_size")


def is_tokeniser(value: object) -> bool:
    """Returns whether the value is a tokeniser, or a tokeniser's model, which can be used by itself."""
    module, name = type(value).__module__, type(value).__name__
    return (module, name) == ("tokenizers", "Tokenizer") or module == "tokenizers.models"


def samples(tokeniser: Any) -> bool:
    """Returns whether it draws from a generator in compiled code, which nothing can seed."""
    return not {"alpha", "dropout"}.isdisjoint(switches(tokeniser))


def pads_to_the_longest(tokeniser: Any) -> bool:
    """Returns whether a text's padding depends on the other texts in its call."""
    padding = getattr(tokeniser, "padding", None)
    return bool(padding and padding["length"] is None)


def switches(value: object) -> dict[str, Any]:
    """Returns the settings that change a tokeniser's ids and are turned on. Any other value has none."""
    names = (*_MODEL_SETTINGS, "encode_special_tokens") if is_tokeniser(value) else ()
    return {name: setting for name in names if (setting := getattr(_owner(value, name), name, None))}


def reduce(value: Any) -> Any:
    """Returns how to pickle a tokeniser with its `switches`, most of which its own pickle loses, or NotImplemented."""
    if not (settings := switches(value)):
        return NotImplemented
    make, arguments, state = value.__reduce_ex__(2)[:3]
    return make, arguments, (state, settings), None, None, _restore


def _restore(tokeniser: Any, stored: tuple[object, dict[str, Any]]) -> None:
    state, settings = stored
    tokeniser.__setstate__(state)
    for name, value in settings.items():
        setattr(_owner(tokeniser, name), name, value)


def _owner(tokeniser: object, setting: str) -> object:
    return getattr(tokeniser, "model", tokeniser) if setting in _MODEL_SETTINGS else tokeniser
