"""Hosts that are network namespaces of the test's own, on a bridge that reaches nothing else."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from towerfeed_deploy import janitor


@dataclass
class Host:
    name: str
    address: str

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.name]

    def run(self, *command, env=(), **options):
        command = [*self.prefix, *map(str, command)]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **dict(env)}, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def status(self, env):
        return json.loads(self.run(sys.executable, "-m", "towerfeed", "status", "--json", env=env))


class RayNode:
    """`ray start` on a host, until the block ends or `kill` is called."""

    def __init__(self, host, *flags, env):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        # Without this file, Ray asks three clouds' metadata servers where it runs, even with usage statistics off.
        Path(self._folder.name, "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {"HOME": self._folder.name, "RAY_TMPDIR": self._folder.name, **env}
        command = [
            Path(sys.executable).with_name("ray"),
            "start",
            "--block",
            f"--node-ip-address={host.address}",
            *flags,
        ]
        self._process = subprocess.Popen(
            [*host.prefix, *command],
            env={**os.environ, **self.env, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_until_up(self):
        assert any("Ray runtime started" in line for line in self._process.stdout), "ray start failed"
        return self

    def kill(self):
        if self._process.poll() is None:
            janitor.kill_families([psutil.Process(self._process.pid)])
            self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._process.stdout.close()
        self._folder.cleanup()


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
