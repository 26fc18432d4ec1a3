"""A trainer's host drops off the network, between two network namespaces of the test's own."""

import json
import time
from types import SimpleNamespace

import pytest

from tests import network, processes


@pytest.mark.slow
def test_the_others_hear_of_a_rank_whose_host_goes_silent(numbers, tmp_path):
    with (
        network.hosts(2) as (here, there),
        processes.Serve(tmp_path, "--host", "0.0.0.0", "--workers", 1, prefix=here.prefix) as serve,
    ):
        inside = [here.prefix, there.prefix]
        service = SimpleNamespace(address=f"{here.address}:{serve.port}", token=serve.token)
        with processes.Trainers(service, "varied", [numbers(300)], 2, prefixes=inside, epochs=None) as trainers:
            assert trainers.step()["count"] == 16
            there.run("ip", "link", "set", "wire", "down")
            began = time.monotonic()
            said = json.loads(trainers.ranks[0].stdout.readlines()[-1])
            print(f"Rank 0 heard after {time.monotonic() - began:.1f} s.")
    assert said["message"].startswith("Rank 1 of job 'trainers' died or lost its connection")
