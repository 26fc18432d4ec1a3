"""A trainer that leaves its loop in the way that it is told to, and says what it has left behind."""

import json
import os
import signal
import sys
import threading
import time

import towerfeed
from tests import streams


def main(way, folder, workers):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
    if "towers" in way:
        import tensorflow as tf
    environment = dict(os.environ)
    stall_s = 600 if "ctrl-c" in way else 0
    pipeline = streams.ids(folder).map(lambda number: time.sleep(stall_s * (number > 4)) or number, numpy=True)
    try:
        with (
            towerfeed.local(workers=workers) as service,
            service.feed(pipeline.batch(2), epochs=None, _chunk_records=1) as feed,
        ):
            step = feed.__next__
            if "towers" in way:
                towers = towerfeed.tensorflow.Towers(feed, ["/CPU:0"])
                step = tf.function(lambda: towers.dequeue()) if "graph" in way else towers.__next__
            step(), step()
            print(service.token, flush=True)
            sys.stdin.readline()
            if "exception" in way:
                raise KeyError
            if "ctrl-c" in way:
                print("waiting", flush=True)
                step()
        ended = "break"
    except (KeyError, KeyboardInterrupt) as error:
        ended = type(error).__name__
    streams.until(lambda: threading.active_count() == 1, timeout_s=5)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
    assert signal.set_wakeup_fd(-1) == -1
    assert environment == dict(os.environ)
    assert "ray" not in sys.modules
    print(json.dumps(ended), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
