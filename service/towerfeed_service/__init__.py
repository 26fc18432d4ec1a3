"""The coordinator: a core without I/O, and the gRPC server round it. Not public API."""

import logging

# Silent inside a trainer's process: each rank logs what concerns it.
logging.getLogger(__name__).addHandler(logging.NullHandler())
