"""Reads the two settings of a Hugging Face tokeniser that keep a stream from being reproduced.

A saved tokenizer.json can turn them on unnoticed. Transformers sets the padding anew in each call.
"""

import pickle
from typing import Any

SAMPLING = "a tokeniser's subword dropout or sampling"


def is_tokeniser(value: object) -> bool:
    return (type(value).__module__, type(value).__name__) == ("tokenizers", "Tokenizer")


def samples(tokeniser: Any) -> bool:
    """Returns whether it draws from a generator in compiled code, which nothing can seed."""
    return bool(getattr(tokeniser.model, "dropout", None) or getattr(tokeniser.model, "alpha", None))


def reduce(value: object) -> Any:
    """Returns how to pickle a tokeniser that samples, or NotImplemented. Its own pickle leaves the sampling out."""
    model = getattr(value, "model", None) if is_tokeniser(value) else None
    if not getattr(model, "alpha", None):
        return NotImplemented
    return _restored, (pickle.dumps(value), {name: getattr(model, name) for name in ("alpha", "nbest_size")})


def _restored(pickled: bytes, settings: dict[str, Any]) -> Any:
    tokeniser = pickle.loads(pickled)
    for name, value in settings.items():
        setattr(tokeniser.model, name, value)
    return tokeniser


def pads_to_the_longest(tokeniser: Any) -> bool:
    """Returns whether a text's padding depends on the other texts in its call."""
    return bool(tokeniser.padding and tokeniser.padding["length"] is None)
