"""Stands in for the TF1 input module of queues and reader threads, with the same calls and flags."""

from towerfeed.batching._dataset import pipeline
from towerfeed.batching._flags import FLAGS
from towerfeed.batching._inputs import batch_inputs, distorted_inputs, inputs

__all__ = ["FLAGS", "batch_inputs", "distorted_inputs", "inputs", "pipeline"]
