"""A tf.data service worker, which lives as long as its standard input is open."""

import sys

import tensorflow as tf

if __name__ == "__main__":
    service = tf.data.experimental.service
    server = service.WorkerServer(service.WorkerConfig(dispatcher_address=sys.argv[1]))
    print("up", flush=True)
    sys.stdin.read()
