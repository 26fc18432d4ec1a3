"""A Ray cluster of several hosts, with trainers that have neither Ray nor the data."""

import contextlib
import shutil
from types import SimpleNamespace

import pytest

from tests import network, processes, shards, streams

pytestmark = pytest.mark.slow

CUT = """
table inet cut {
    chain in { type filter hook input priority 0; iifname "wire" drop; }
    chain out { type filter hook output priority 0; oifname "wire" drop; }
}
"""


def test_the_stream_is_the_local_one_through_a_partition_and_a_nodes_death(in_process, tmp_path):
    if not shutil.which("nft"):
        pytest.skip("needs nftables")
    data = shards.write_numbers(tmp_path / "data", 300)
    with in_process.feed(streams.varied(data), epochs=None) as local, contextlib.ExitStack() as stack:
        head, first, second, gpu, *trainer_hosts = stack.enter_context(network.hosts(6))
        ray = {"env": {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "t" * 32}}
        small, join = "--object-store-memory=80000000", f"--address={head.address}:6379"
        flags = ["--head", "--num-cpus=0", "--include-dashboard=false", small]
        on_head = stack.enter_context(network.RayNode(head, *flags, **ray)).wait_until_up()
        # One at a time, since on one file system they would race for the names of their sockets.
        nodes = [
            stack.enter_context(
                network.RayNode(host, join, small, "--num-cpus=2", f"--num-gpus={gpus}", **ray)
            ).wait_until_up()
            for host, gpus in ((first, 0), (second, 0), (gpu, 1))
        ]
        env = {**on_head.env, "HOME": str(tmp_path), "TOWERFEED_WORKER_PORTS": "9000-9003", "TOWERFEED_WORKERS": "4"}
        flags = ["--host", "0.0.0.0", "--ray-address", f"{head.address}:6379"]
        serve = stack.enter_context(processes.Serve(tmp_path, *flags, env=env, prefix=head.prefix))
        service = SimpleNamespace(address=f"{head.address}:{serve.port}", token=serve.token)

        def places():
            status = head.status({"TOWERFEED_ADDRESS": service.address, "TOWERFEED_TOKEN": service.token})
            return sorted(worker["address"] for worker in status["workers"])

        def on(*hosts):
            return [f"{host.address}:{port}" for host in hosts for port in (9000, 9001)]

        assert places() == on(first, second)

        # `ip netns exec` gives each trainer mounts of its own, in which the data is hidden.
        (tmp_path / "no_ray").mkdir()
        (tmp_path / "no_ray" / "ray.py").write_text("raise SystemExit('a trainer imported Ray')")
        hide = [
            "sh",
            "-c",
            'mount -t tmpfs none "$0" && export PYTHONPATH="$1:$PYTHONPATH" && shift && exec "$@"',
        ]
        prefixes = [[*host.prefix, *hide, str(data), str(tmp_path / "no_ray")] for host in trainer_hosts]
        trainers = processes.Trainers(
            service, "varied", [data], 2, lockstep=True, prefixes=prefixes, epochs=None, _chunk_records=5
        )
        stack.enter_context(trainers)

        def compare(steps=100):  # more than the trainers and the queues can hold
            for _ in range(steps):
                assert trainers.step() == streams.summary(next(local))
            return True

        compare()
        first.run("nft", "-f", "-", input=CUT)
        compare()
        streams.until(lambda: places() == on(second))
        first.run("nft", "delete", "table", "inet", "cut")
        streams.until(lambda: compare(10) and len(places()) == 4)
        nodes[1].kill()
        compare()
        streams.until(lambda: compare(10) and [place.split(":")[0] for place in places()] == [first.address] * 2)
    assert serve.process.returncode == 0
