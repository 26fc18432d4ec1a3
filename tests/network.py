"""Hosts that are network namespaces of the test's own, on a bridge that reaches nothing else."""

import contextlib
import os
import subprocess
import uuid
from dataclasses import dataclass

import pytest


@dataclass
class Host:
    name: str
    address: str

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.name]

    def run(self, *command):
        subprocess.run([*self.prefix, *command], check=True, capture_output=True)


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextlib.contextmanager
def hosts(count):
    switch = f"towerfeed-{os.getpid()}-{uuid.uuid4().hex[:6]}"
    made = [Host(f"{switch}-{number}", f"198.18.0.{number + 1}") for number in range(count)]
    with contextlib.ExitStack() as stack:
        try:
            for name in [switch, *(host.name for host in made)]:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", switch, "link", "add", "name", "switch", "up", "type", "bridge")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs `ip` and the right to make network namespaces")
        for number, host in enumerate(made):
            port = f"port{number}"
            ip("link", "add", "wire", "netns", host.name, "type", "veth", "peer", "name", port, "netns", switch)
            ip("-n", switch, "link", "set", port, "master", "switch", "up")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "wire")
            ip("-n", host.name, "link", "set", "wire", "up")
            ip("-n", host.name, "link", "set", "lo", "up")
        yield made
