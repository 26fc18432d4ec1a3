"""Feeds TensorFlow devices."""

from towerfeed.tensorflow._towers import Towers

__all__ = ["Towers"]
