"""Feeds TensorFlow devices."""

from towerfeed.tensorflow._dataset import as_dataset
from towerfeed.tensorflow._replicas import Replicas, distribute
from towerfeed.tensorflow._towers import Towers

__all__ = ["Replicas", "Towers", "as_dataset", "distribute"]
