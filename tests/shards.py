"""Writes TFRecord files with none of the product's code."""

import struct

import google_crc32c


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def encode(records):
    frames = []
    for record in records:
        length = struct.pack("<Q", len(record))
        frames += [length, checksum(length), record, checksum(record)]
    return b"".join(frames)


def write_numbers(folder, count, shards=3):
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        numbers = range(count * shard // shards, count * (shard + 1) // shards)
        (folder / f"part-{shard:03}").write_bytes(encode(b"%d" % number for number in numbers))
    return folder


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)
