"""The flags of the TF1 input module."""

import tensorflow as tf
from absl import flags

FLAGS = tf.compat.v1.flags.FLAGS  # these parse the command line on first use, as in TF1

_UNUSED = "Accepted, and not needed: the service shuffles all records without a queue."
_DEFINITIONS: list[tuple[str, int, str]] = [
    ("batch_size", 32, "Examples in each trainer's batch."),
    ("num_preprocess_threads", 4, "Workers of a local service, at most the CPUs. With 0 it runs in this process."),
    ("num_readers", 4, "At least 1. Every worker reads for itself."),
    ("shuffle_files_when_train", True, "Whether training shuffles the records, or takes them in file order."),
    ("num_batch_join", 4, "Times buffer_queue_capacity_multiply_factor, the batches that wait in the trainer."),
    ("buffer_queue_capacity_multiply_factor", 1, "See num_batch_join."),
    ("input_queue_memory_factor", 16, _UNUSED),
    ("examples_per_shard", 1024, _UNUSED),
    ("use_MIMO_inputs_pipeline", False, "Accepted, and not needed: inputs and outputs are always lists."),
]

for _name, _default, _help in _DEFINITIONS:
    if _name not in flags.FLAGS:
        _define = flags.DEFINE_boolean if isinstance(_default, bool) else flags.DEFINE_integer
        _define(_name, _default, _help, allow_override=True)  # the program may yet define its own
