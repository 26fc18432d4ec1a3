"""The worker: shards, order, transforms, queue and row server. Not public API."""
