"""A trainer's host drops off the network, between two network namespaces of the test's own."""

import contextlib
import json
import os
import subprocess
import time
from types import SimpleNamespace

import pytest

from tests import processes

HERE, THERE = "198.18.0.1", "198.18.0.2"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"towerfeed-{os.getpid()}-{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs `ip` and the right to make network namespaces")
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, (HERE, THERE), strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def test_the_others_hear_of_a_rank_whose_host_goes_silent(hosts, numbers, tmp_path):
    inside = [["ip", "netns", "exec", name] for name in hosts]
    with processes.Serve(tmp_path, "--host", "0.0.0.0", "--workers", 1, prefix=inside[0]) as serve:
        service = SimpleNamespace(address=f"{HERE}:{serve.port}", token=serve.token)
        with processes.Trainers(service, "varied", [numbers(300)], 2, prefixes=inside, epochs=None) as trainers:
            assert trainers.step()["count"] == 16
            ip("-n", hosts[1], "link", "set", "wire", "down")
            began = time.monotonic()
            said = json.loads(trainers.ranks[0].stdout.readlines()[-1])
            print(f"Rank 0 heard after {time.monotonic() - began:.1f} s.")
    assert said["message"].startswith("Rank 1 of job 'trainers' died or lost its connection")
