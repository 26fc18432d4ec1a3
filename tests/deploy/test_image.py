"""The Dockerfile and the file for `ray up`. No image is built, and no cloud is asked."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import processes

DOCKERFILE = processes.ROOT / "deploy" / "Dockerfile"


def instructions(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE.read_text(), re.MULTILINE)


def test_hadolint_passes_and_the_user_is_not_root():
    subprocess.run([Path(sys.executable).with_name("hadolint"), DOCKERFILE], check=True)
    assert instructions("USER") == ["10001"]


def test_every_file_names_the_same_ray():
    (version,) = re.findall(r"^ray==(.*)", (processes.ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert f"ray[default]=={version}" in DOCKERFILE.read_text()
    assert yaml.safe_load((processes.ROOT / "deploy/helm/towerfeed/values.yaml").read_text())["rayVersion"] == version


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_install_steps_give_a_working_service_in_a_clean_environment(numbers, tmp_path):
    source, venv = tmp_path / "src", tmp_path / "venv"
    source.mkdir()
    for *names, target in map(str.split, instructions("COPY")):
        for name in names:
            (shutil.copytree if (processes.ROOT / name).is_dir() else shutil.copy)(
                processes.ROOT / name, source / target
            )
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    env = {**os.environ, "PATH": f"{venv}/bin:{os.defpath}", "PYTHONPATH": ""}
    try:
        (install,) = [step for step in instructions("RUN") if not step.startswith("apt-get")]
        subprocess.run(install, shell=True, cwd=source, env=env, check=True)
        shutil.rmtree(source)
        code = """
import sys, towerfeed, towerfeed._cli, towerfeed._cli.contact_sheet, towerfeed_deploy.metrics
import ray.autoscaler._private.kuberay.run_autoscaler
with towerfeed.local(workers=1) as service:
    print(next(service.feed(towerfeed.read_tfrecords(sys.argv[1]).map(lambda r: r + "!").batch(2))).data.tolist())
"""
        assert (
            subprocess.check_output(["python", "-c", code, numbers(17)], env=env, cwd=tmp_path) == b"[b'0!', b'1!']\n"
        )
        subprocess.run([*json.loads(instructions("CMD")[0]), "--help"], env=env, check=True)
    finally:
        shutil.rmtree(venv)


def test_the_cluster_file_fits_rays_schema_and_its_command_fits_serve():
    from ray.autoscaler._private.util import fillout_defaults, validate_config
    from typer.main import get_command

    from towerfeed._cli import app

    config = yaml.safe_load((processes.ROOT / "deploy" / "examples" / "ray-up.yaml").read_text())
    validate_config(fillout_defaults(config))
    _, _, name, *flags = shlex.split(config["head_start_ray_commands"][-1].partition(">>")[0])
    assert get_command(app).commands[name].make_context(name, flags).params["max_workers"] == 128
