"""Shards in a real S3 server on loopback: SeaweedFS, behind a relay that counts what is downloaded."""

import contextlib
import gzip
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pyarrow import fs

import towerfeed
from tests import hosts, processes, shards, streams

pytestmark = pytest.mark.slow

WEED = processes.ROOT / ".tools" / "bin" / "weed"
SHARDS, RECORDS, RECORD_BYTES = 1100, 20, 2000
SHARD_BYTES = RECORDS * (RECORD_BYTES + 16)
ALL_BYTES = SHARDS * SHARD_BYTES


class Server:
    def __init__(self, folder):
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = processes.free_ports(len(names))
        self.port, self.downloaded, self._lock = ports[0], 0, threading.Lock()
        self._command = [WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
        self._command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-master.electionTimeout=1s"]
        self._command += [
            "-volume.preStopSeconds=0",
            *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
        ]
        self.relay = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self.relay.accept()[0]:
                try:
                    server = socket.create_connection(("127.0.0.1", self.port))
                except OSError:
                    client.close()
                    continue
                for ends in ((client, server, 0), (server, client, 1)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target, counted):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                with self._lock:
                    self.downloaded += len(data) * counted
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def local_copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copy")
    for name in ("train", "other"):
        (folder / name).mkdir()
    for shard in range(SHARDS):
        records = ((b"%d " % (shard * RECORDS + n)).ljust(RECORD_BYTES, b".") for n in range(RECORDS))
        (folder / "train" / f"part-{shard:05}-of-{SHARDS:05}").write_bytes(shards.encode(records))
    for kind in ("parquet", "webdataset", "custom"):
        shards.write_source(folder / "other" / kind, kind, [[1, 2, 3], [4, 5]])
    (folder / "other" / "a b+c%20.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    return folder


@pytest.fixture(scope="module")
def s3(local_copy, tmp_path_factory):
    if not WEED.exists():
        pytest.skip("needs the programs that `make test-slow` puts in .tools")
    server = Server(tmp_path_factory.mktemp("weed"))
    with pytest.MonkeyPatch.context() as patch, server.relay:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.relay.getsockname()[1]}")
        for name, value in (("ACCESS_KEY_ID", "key"), ("SECRET_ACCESS_KEY", "secret"), ("DEFAULT_REGION", "us-east-1")):
            patch.setenv(f"AWS_{name}", value)
        server.start()
        try:
            store = fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{server.port}", allow_bucket_creation=True)

            def put(path):
                with store.open_output_stream(f"bucket/{path.relative_to(local_copy)}", compression=None) as stream:
                    return stream.write(path.read_bytes())

            def is_up():
                with contextlib.suppress(OSError):
                    store.create_dir("bucket")
                    return put(next((local_copy / "train").iterdir()))

            streams.until(is_up)
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(put, filter(lambda path: path.is_file(), local_copy.rglob("*"))))
            yield server
        finally:
            server.kill()


def numbers_in(shards, **shuffle):
    source = towerfeed.read_tfrecords(shards).shuffle(**shuffle)
    return source.map_rows(
        lambda records: np.array([int(record[:8].split()[0]) for record in records]), numpy=True
    ).batch(64)


def test_a_small_cache_starts_after_one_window_and_downloads_each_byte_about_once(s3, local_copy, in_process, tmp_path):
    expected = streams.stream(in_process, numbers_in(local_copy / "train", window_shards=40), epochs=2)
    before = s3.downloaded
    with (
        hosts.service(tmp_path, cache_bytes=ALL_BYTES // 5) as service,
        service.feed(numbers_in("s3://bucket/train", window_shards=40), epochs=2) as feed,
    ):
        steps = [streams.summary(next(feed))]
        first_bytes = s3.downloaded - before
        steps += map(streams.summary, feed)
        made = [worker.chunks_done for worker in service.status().workers]
    times = (s3.downloaded - before) / ALL_BYTES / 2
    print(f"{first_bytes / SHARD_BYTES:.0f} shards before the first step; each byte {times:.2f} times an epoch.")
    assert steps == expected
    assert first_bytes < 3 * 40 * SHARD_BYTES  # the window, the listing, and the next window on its way
    assert times <= 1.2
    assert min(made) > max(made) / 2
    assert all(sum(path.stat().st_size for path in cache.iterdir()) <= ALL_BYTES / 5 for cache in tmp_path.iterdir())


def test_ray_workers_give_the_local_stream_through_a_restart_of_the_server(s3, local_copy, in_process):
    expected = streams.stream(in_process, numbers_in(local_copy / "train", window_shards=16, run=4))
    pipeline = numbers_in(f"s3://bucket/train/part@{SHARDS}", window_shards=16, run=4)
    with towerfeed.local(workers=2) as service, service.feed(pipeline, resume=expected[200]["state"]) as feed:
        steps = [streams.summary(next(feed))]
        s3.kill()
        with ThreadPoolExecutor(1) as pool:
            rest = pool.submit(lambda: list(map(streams.summary, feed)))
            streams.until(lambda: feed.stats().workers_wait_s > 2)
            assert not rest.done()
            s3.start()
            assert steps + rest.result() == expected[201:]


def test_a_full_shuffle_that_would_not_fit_says_what_to_write_before_it_downloads(s3, local_copy, in_process, tmp_path):
    with hosts.service(tmp_path, cache_bytes=ALL_BYTES // 5) as service:
        with pytest.raises(towerfeed.LimitError, match=r"Write \.shuffle\(window_shards=55\)"):
            next(service.feed(numbers_in("s3://bucket/train/part-*")))
        assert not list(tmp_path.rglob("*.raw"))
        few = "train/part-0000[0-7]-*"
        assert streams.stream(service, numbers_in(f"s3://bucket/{few}")) == streams.stream(
            in_process, numbers_in(local_copy / few)
        )


def test_every_format_is_read_from_a_bucket(s3, two_hosts):
    def read(source):
        return streams.values(two_hosts.feed(source.batch(2)))

    root = "s3://bucket/other"
    assert read(towerfeed.read_parquet(f"{root}/parquet/").map(lambda row: row["n"], numpy=True)) == [1, 2, 3, 4, 5]
    assert read(towerfeed.read_webdataset(f"{root}/web*/*").map(lambda s: int(s["txt"]), numpy=True)) == [1, 2, 3, 4, 5]
    assert read(towerfeed.read(f"{root}/custom", shards.semicolons)) == [b"1", b"2", b"3", b"4", b"5"]
    assert read(towerfeed.read_files(f"{root}/**/0001").take(1)) == [b"4;5;"]
    assert read(towerfeed.read_lines(f"{root}/a b+c%20.gz")) == [b"one", b"two"]


@pytest.mark.parametrize(
    ("url", "text"),
    [
        ("s3://bucket/nothing-*", "No shard matches"),
        ("s3://absent/a", "No shard|NO_SUCH_BUCKET"),
        ("s4://bucket/a", "cannot be opened"),
    ],
)
def test_a_wrong_url_is_an_error_at_once(s3, two_hosts, url, text):
    with pytest.raises(towerfeed.DataError, match=text):
        next(two_hosts.feed(towerfeed.read_tfrecords(url).batch(1), timeout_s=30))
