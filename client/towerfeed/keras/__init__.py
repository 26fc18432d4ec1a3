"""Trains and evaluates a compiled Keras model from a feed."""

from towerfeed.keras._loops import evaluate, fit

__all__ = ["evaluate", "fit"]
