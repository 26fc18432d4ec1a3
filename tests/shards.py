"""Writes shards with none of the product's code."""

import gzip
import io
import struct
import tarfile

import google_crc32c
import pyarrow.parquet

import towerfeed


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


def tar(samples):
    """Of (key, {extension: content}) pairs."""
    with tarfile.open(fileobj=(written := io.BytesIO()), mode="w") as archive:
        for key, members in samples:
            for extension, content in members.items():
                member = tarfile.TarInfo(f"{key}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return written.getvalue()


def semicolons(file):
    """A format of the user's own."""
    return file.read().split(b";")[:-1]


def write_source(folder, kind, shards):
    """Writes lists of numbers as shards of some kind, and gives the pipeline that reads them as numbers."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, numbers in enumerate(shards):
        path, texts = folder / f"{index:04}", [b"%d" % number for number in numbers]
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.table({"n": pyarrow.array(numbers, "int64")}), path, row_group_size=3)
        elif kind == "webdataset":
            path.write_bytes(gzip.compress(tar((text.decode(), {"txt": text}) for text in texts)))
        elif kind in ("lines", "custom"):
            path.write_bytes(b"".join(text + (b"\n" if kind == "lines" else b";") for text in texts))
        else:
            path.write_bytes(gzip.compress(encode(texts)) if kind == "gzip" else encode(texts))
    if kind == "parquet":
        return towerfeed.read_parquet(folder).map(lambda row: int(row["n"]), numpy=True)
    if kind == "webdataset":
        return towerfeed.read_webdataset(folder).map(lambda sample: int(sample["txt"]), numpy=True)
    read = {"lines": towerfeed.read_lines, "custom": lambda folder: towerfeed.read(folder, semicolons)}
    return read.get(kind, towerfeed.read_tfrecords)(folder).map(int, numpy=True)
