"""Runs towerfeed and its peers in turn on the same files and cores: `python -m benchmarks --help`."""
