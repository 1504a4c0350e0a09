"""The files under launch/ and docker/, and scripts/setup: their linters pass, and their command lines run."""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import venv
import zipfile
from pathlib import Path

import pytest
import torch
import yaml
from fake_slurm import run_until_time_limit
from rank_pool import free_port

from dtrainer.launch import main

ROOT = Path(__file__).parents[2]
TOOLS = Path(sys.executable).parent
MANIFEST, BUCKET_MANIFEST = ROOT / "launch/kubernetes.yaml", ROOT / "launch/kubernetes-s3.yaml"
DOCKERFILE = ROOT / "docker/Dockerfile"
TINY = ["--model.layers=1", "--model.width=16", "--model.context=8", "--trainer.limit_val_batches=2"]
PATIENCE_S = 240


def lint(tool, *arguments):
    result = subprocess.run([TOOLS / tool, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_shell_script_passes_shellcheck():
    files = [path for folder in (".ci", "docker", "launch", "scripts") for path in (ROOT / folder).rglob("*")]
    scripts = [path for path in files if path.is_file() and re.match(rb"#!.*\b(ba)?sh\b", path.read_bytes())]
    assert {ROOT / ".ci/run", ROOT / "scripts/setup", ROOT / "launch/slurm.sh"} <= set(scripts)
    lint("shellcheck", *scripts)


def test_the_dockerfile_passes_hadolint():
    lint("hadolint", DOCKERFILE)


def test_the_manifests_fit_the_schema_of_the_oldest_kubernetes_that_they_name():
    paths = MANIFEST, BUCKET_MANIFEST
    (version,) = {re.search(r"Kubernetes (\d+\.\d+) or later", path.read_text())[1] for path in paths}
    output = lint("kubernetes-validate", "--strict", "--kubernetes-version", version, *paths)
    # It only warns of a kind that it has no schema for.
    assert output.count("passed") == sum(len(resources(path)) for path in paths)


@pytest.mark.parametrize("path", sorted((ROOT / "launch/configs").iterdir()), ids=lambda path: path.name)
def test_an_example_config_parses(path, capsys):
    assert main(["--config", str(path), "--print_config"]) == 0
    resolved = yaml.safe_load(capsys.readouterr().out)
    assert resolved["trainer"]["run_dir"] == f"runs/{path.stem}"


def resources(path=MANIFEST):
    return {resource["kind"]: resource for resource in yaml.safe_load_all(path.read_text())}


def pod_settings():
    pod = resources()["Job"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container, {variable["name"]: variable["value"] for variable in container["env"]}


def test_the_parts_of_the_manifest_agree():
    job, service = resources()["Job"], resources()["Service"]
    pod, _, variables = pod_settings()
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == int(variables["NODES"])
    assert list(service["spec"]["selector"].values()) == [job["metadata"]["name"]]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert variables["FIRST_POD"] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["terminationGracePeriodSeconds"] > int(variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])


def test_the_manifest_for_a_bucket_differs_only_in_where_the_run_is():
    expected = resources()
    pod = expected["Job"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for volumes in (pod["volumes"], container["volumeMounts"]):
        volumes[:] = [volume for volume in volumes if volume["name"] != "runs"]
    del expected["PersistentVolumeClaim"]
    container["args"][-1] = "--trainer.run_dir=s3://bucket/runs/gpt"
    container["envFrom"] = [{"secretRef": {"name": "dtrainer"}}]
    assert resources(BUCKET_MANIFEST) == expected


@pytest.fixture
def start(tmp_path):
    """Starts a command with the project's tools on its PATH, and ends it after the test."""
    processes = []

    def start(command, folder, variables):
        environment = {**os.environ, "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}", **variables}
        with (tmp_path / "output").open("a") as log:
            processes.append(
                subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
            )
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    print((tmp_path / "output").read_text(errors="replace"))


def start_pods(start, tmp_path, *options):
    """What the kubelet would start, on loopback and on the CPU. Each pod has a folder of its own."""
    _, container, variables = pod_settings()
    variables.update(RANKS_PER_NODE="1", FIRST_POD="127.0.0.1", PORT=str(free_port()))
    init, _, *entry_point = container["command"]
    assert init == json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE.read_text(), re.MULTILINE)[1])[0]
    mounts = {mount["name"]: Path(mount["mountPath"]) for mount in container["volumeMounts"]}
    pods = []
    for index in range(int(variables["NODES"])):
        folder = tmp_path / f"pod-{index}"
        config = folder / mounts["config"].relative_to(container["workingDir"])
        config.mkdir(parents=True, exist_ok=True)
        for name, text in resources()["ConfigMap"]["data"].items():
            (config / name).write_text(text)
        variables["JOB_COMPLETION_INDEX"] = str(index)
        arguments = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in container["args"]]
        pods.append(start([*entry_point, *arguments, *TINY, "--trainer.device=cpu", *options], folder, variables))
    return pods, tmp_path / "pod-0" / mounts["runs"].relative_to(container["workingDir"]) / "gpt"


def wait_for_training(run_dir, processes):
    deadline, rows = time.monotonic() + PATIENCE_S, run_dir / "metrics.jsonl"
    while not (rows.exists() and rows.stat().st_size):
        assert all(process.poll() is None for process in processes), "the job ended before it trained"
        assert time.monotonic() < deadline, "the job wrote no row"
        time.sleep(0.1)


def saved_step(run_dir):
    return torch.load(run_dir / "checkpoints/last.pt", weights_only=True)["step"]


def launches(run_dir):
    lines = (run_dir / "launches.jsonl").read_text().splitlines()
    return [(launch["step"], launch["world_size"]) for launch in map(json.loads, lines)]


# Nothing but a stop or the end writes a checkpoint, and the end does not come.
ENDLESS = ["--trainer.max_steps=100000000", "--trainer.checkpoint_every=null"]


@pytest.mark.slow
def test_the_manifests_pods_save_when_one_is_evicted_and_their_replacements_finish(start, tmp_path):
    pods, run_dir = start_pods(start, tmp_path, *ENDLESS)
    wait_for_training(run_dir, pods)
    pods[1].terminate()
    eviction, stop = resources()["Job"]["spec"]["podFailurePolicy"]["rules"]
    assert (eviction["action"], stop["action"]) == ("Ignore", "Ignore")
    assert [pod.wait(PATIENCE_S) for pod in pods] == stop["onExitCodes"]["values"] * 2
    stopped_at = saved_step(run_dir)

    pods, _ = start_pods(start, tmp_path, f"--trainer.max_steps={stopped_at + 3}")
    assert [pod.wait(PATIENCE_S) for pod in pods] == [0, 0]
    assert launches(run_dir) == [(0, 2), (stopped_at, 2)]
    assert saved_step(run_dir) == stopped_at + 3


@pytest.mark.slow
def test_the_local_recipe_saves_on_sigusr1(start, tmp_path):
    command = [ROOT / "launch/local.sh", "--config", ROOT / "launch/configs/cpu.yaml", *TINY, *ENDLESS]
    job, run_dir = start(command, tmp_path, {"RANKS_PER_NODE": "1"}), tmp_path / "runs/cpu"
    wait_for_training(run_dir, [job])
    job.send_signal(signal.SIGUSR1)
    assert job.wait(PATIENCE_S) == 1
    assert saved_step(run_dir) > 0


def test_slurm_ends_the_other_nodes_after_a_failure_and_never_after_a_success(tmp_path):
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\necho "$@"\n')
    srun.chmod(0o755)
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2"}
    arguments = subprocess.check_output([ROOT / "launch/slurm.sh", tmp_path], env=variables, text=True).split()
    assert arguments[: arguments.index("bash")] == ["--kill-on-bad-exit=1", "--wait=0"]


@pytest.mark.parametrize(
    ("saved", "script", "requeues"),
    [
        ("step-00000009.pt", "", True),
        ("step-00000009/manifest.json", "", True),
        ("step-00000009/.incomplete", "", False),
        ("step-00000009.damaged/manifest.json", "", False),
        ("../.dtrainer-restarts/job.json", "train.py", True),
        ("step-00000009.pt", "train.py", False),
    ],
)
def test_slurm_requeues_only_after_a_new_complete_checkpoint_of_either_format(tmp_path, saved, script, requeues):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/step-00000005.pt").touch()
    path = tmp_path / "checkpoints" / saved
    job = f'echo "$@"; mkdir -p "{path.parent}"; touch "{path}"'
    ended = run_until_time_limit(tmp_path, tmp_path, job, {"PATH": os.environ["PATH"], "LIGHTNING_SCRIPT": script})
    assert ("train.py" in ended.stdout, "-m dtrainer.launch" in ended.stdout) == (bool(script), not script)
    assert ("requeue 1" in ended.stdout, "is not requeued" in ended.stderr) == (requeues, not requeues)


def image_instructions(variant):
    """The instructions that build a variant, in order, as pairs such as ("RUN", "pip install torch")."""
    stages = re.split(r"^FROM ", DOCKERFILE.read_text().replace("\\\n", ""), flags=re.MULTILINE)
    wanted = (" AS base", f" AS {variant}", "${VARIANT}")
    stages = [stage for stage in stages if stage.partition("\n")[0].endswith(wanted)]
    return re.findall(r"^([A-Z]+) (.*)", "".join(stages), re.MULTILINE)


def test_the_image_has_what_gke_and_infiniband_need():
    words = {(kind, word) for kind, text in image_instructions("cuda") for word in text.split()}
    assert ("ENV", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64") in words
    assert {("RUN", "libibverbs1"), ("RUN", "ibverbs-providers")} <= words


# Choosing a build of torch. The real pip installs empty packages from indexes that are local folders.

BUILD_BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy("project-1-py3-none-any.whl", folder).rpartition("/")[2]
build_editable = build_wheel
"""


def write_wheel(folder, name, version, *metadata):
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "METADATA": "\n".join(["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        "RECORD": "",
    }
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", text)
    return path.name


class Checkout:
    """scripts/setup beside an empty project that needs torch 2.11 or later and pins 2.13.0."""

    def __init__(self, folder):
        self.root = folder / "a checkout"
        write_wheel(self.root, "project", "1", "Requires-Dist: torch>=2.11")
        (self.root / "backend.py").write_text(BUILD_BACKEND)
        (self.root / "pyproject.toml").write_text(
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        )
        (self.root / "scripts").mkdir()
        shutil.copy(ROOT / "scripts/setup", self.root / "scripts")
        self.pin("2.13.0")

        indexes = {"usual": ["2.13.0", "2.14.0"], "cuda12": ["2.10.0+cu126", "2.12.0+cu126", "2.13.0+cu126"]}
        for index, versions in indexes.items():
            wheels = [write_wheel(folder / index / "torch", "torch", version) for version in versions]
            (folder / index / "torch/index.html").write_text("".join(f'<a href="{name}"></a>' for name in wheels))
        self.variables = {
            "PATH": f"{self.root / '.venv/bin'}{os.pathsep}{os.environ['PATH']}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": (folder / "usual").as_uri(),
            "CUDA12": (folder / "cuda12").as_uri(),
        }

        # Installing pip takes seconds, so the environment borrows ours. Do not import pip to find it: after that,
        # torch.compile fails to import setuptools in this process.
        venv.create(self.root / ".venv", symlinks=True)
        (packages,) = self.root.glob(".venv/lib/*/site-packages")
        (packages / "pip").symlink_to(importlib.metadata.distribution("pip").locate_file("pip"))
        pip = self.root / ".venv/bin/pip"
        pip.write_text('#!/bin/sh\nexec python -m pip "$@"\n')
        pip.chmod(0o755)

    def pin(self, version):
        (self.root / "constraints.txt").write_text(f"torch=={version}\n")

    def torch_after(self, command, status=0):
        """Run a shell command in the checkout, and return the version of torch that .venv then has."""
        job = subprocess.run(["sh", "-ec", command], cwd=self.root, env=self.variables, timeout=PATIENCE_S)
        assert job.returncode == status
        (installed,) = self.root.glob(".venv/lib/*/site-packages/torch-*.dist-info")
        return installed.stem.removeprefix("torch-")


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.slow
def test_setup_follows_the_pin_until_another_build_is_chosen(checkout):
    checkout.pin("2.14.0")
    assert checkout.torch_after("scripts/setup") == "2.14.0"
    checkout.pin("2.13.0")
    assert checkout.torch_after("scripts/setup") == "2.13.0"
    assert checkout.torch_after('scripts/setup --torch-index "$CUDA12"') == "2.13.0+cu126"
    checkout.pin("2.14.0")
    assert checkout.torch_after("scripts/setup") == "2.13.0+cu126"


@pytest.mark.slow
def test_setup_never_replaces_a_torch_that_the_user_installed(checkout):
    install = 'pip install --quiet --index-url "$CUDA12" torch=='
    assert checkout.torch_after(f"{install}2.10.0; scripts/setup", status=1) == "2.10.0+cu126"
    assert checkout.torch_after('scripts/setup --torch-index "$CUDA12" --torch-version 2.12.0') == "2.12.0+cu126"


@pytest.mark.parametrize("arguments", [["--torch-index"], ["--torch-version", ""], ["--torch"]], ids=" ".join)
def test_setup_refuses_a_wrong_option(tmp_path, arguments):
    (tmp_path / "scripts").mkdir()
    command = [shutil.copy(ROOT / "scripts/setup", tmp_path / "scripts"), *arguments]
    job = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert job.returncode == 2 and arguments[0] in job.stderr and "Usage: " in job.stderr


@pytest.mark.slow
def test_the_images_pip_commands_install_the_chosen_torch_and_keep_it(checkout):
    instructions = image_instructions("cuda")
    assert {("ARG", "TORCH_INDEX"), ("ARG", "TORCH_VERSION")} <= set(instructions)
    commands = [text for kind, text in instructions if kind == "RUN" and "constraints.txt" in text]
    arguments = ["TORCH_INDEX=$CUDA12 TORCH_VERSION=2.12.0 EXTRAS=report", "ln -s . source"]
    assert checkout.torch_after("\n".join([*arguments, *commands])) == "2.12.0+cu126"
