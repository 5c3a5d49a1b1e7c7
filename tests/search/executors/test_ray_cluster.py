"""Jobs on a real Ray cluster of two nodes, which share no directory with the coordinator."""

import ctypes
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
import timm
from huggingface_hub import constants as hub

from lpsearch.blocks import PRESETS, InputError, apply_overrides, load_plugins
from lpsearch.blocks.backbones.timm_models import fetch_weights
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.training.job import TrainingJob, read_training_record, run_training_job
from lpsearch.search.executors import WorkerError, open_executor
from lpsearch.search.executors.ray_cluster.connection import RAY_ENV

from ...support.cli_process import COMMAND
from ...support.process_helpers import has_exited, wait_until
from ...support.process_helpers import jobs as jobs
from ...support.ray_cluster import start_ray_cluster

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="Ray's clusters need Linux or macOS"),
]


@pytest.fixture(scope="module")
def cluster():
    # The path of `tmp_path` is too long for Ray's Unix sockets.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        for name, value in RAY_ENV.items():
            patch.setenv(name, value)
        with start_ray_cluster(Path(directory)) as cluster:
            cluster.send_command("add remote 1")
            yield cluster


def open_ray_executor(cluster, workers=None, plugins=()):
    return open_executor(None, workers, 1000, plugins, cluster.address)


def test_executor_stages_files_reports_crashes_pauses_and_cancels(cluster, jobs, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "in.txt").write_text("hello")
    with open_ray_executor(cluster) as executor:
        assert executor.describe() == "2 at a time on the CPUs of 2 Ray nodes"
        result = executor.submit(
            jobs.move_to_uppercase, tmp_path, tmp_path / "new" / "out.txt"
        ).result()
        assert Path(result["remote_directory"]).is_relative_to(cluster.directory)
        assert result["output"] == tmp_path / "new" / "out.txt"
        assert result["output"].read_text() == "HELLO"
        assert not (tmp_path / "deep" / "in.txt").exists()
        assert result["node_file"].is_relative_to(os.environ["LPSEARCH_CACHE"])
        assert result["node_file"].read_text() == "from the node"

        with pytest.raises(WorkerError, match="SIGSEGV"):
            executor.submit(ctypes.string_at, 0).result()

        waiting_jobs = [
            executor.submit(jobs.wait_for_file, str(tmp_path / "trigger"), monitored=True)
            for _ in "ab"
        ]
        wait_until(lambda: all(job.progress for job in waiting_jobs))
        with executor.pause_workers():
            (tmp_path / "trigger").touch()
            wait_until(lambda: any(job.done() for job in waiting_jobs))
            time.sleep(1)
            assert [job.result()[0] for job in waiting_jobs if job.done()] == ["remote"]
        workers = dict(job.result() for job in waiting_jobs)
        assert workers.keys() == {"head", "remote"}

        sleeping_jobs = [executor.submit(time.sleep, 600) for _ in range(3)]
        executor.cancel_jobs()
        assert all("canceled" in str(job.exception(0)) for job in sleeping_jobs)

        processes = [psutil.Process(), *cluster.list_processes()]
        connections = [c for p in processes if p.is_running() for c in p.net_connections()]
        addresses = {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert all(map(has_exited, workers.values()))
    assert not list(cluster.directory.glob("*/nodes/*/*"))


PLUGIN = """
import torch
from lpsearch.blocks import ATTENTION

ATTENTION["mine"] = torch.nn.Identity
"""
BACKBONE = "mobilenetv3_small_050"


@pytest.fixture
def fake_hub_weights(tmp_path, monkeypatch):
    """Random weights, in a Hugging Face cache that only this process uses."""
    model = tmp_path / "hub" / f"models--timm--{BACKBONE}.lamb_in1k"
    for name in "refs", "snapshots/abc":
        (model / name).mkdir(parents=True)
    (model / "refs" / "main").write_text("abc")
    weights = timm.create_model(BACKBONE).state_dict()
    safetensors.torch.save_file(weights, model / "snapshots" / "abc" / "model.safetensors")
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("fake_hub_weights")
def test_training_resumes_on_another_node_after_node_loss(cluster, tiny_data, tmp_path, capsys):
    from lpsearch.blocks import ATTENTION

    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    load_plugins([plugin])
    choices = {"backbone": BACKBONE, "pretrained": True, "attention": "mine"}
    try:
        candidate = apply_overrides(PRESETS["plain"], choices | {"image_size": 64, "epochs": 4})
    finally:
        del ATTENTION["mine"]
    dataset, directory = cache_images(load_dataset(tiny_data), [64]), tmp_path / "trial"
    with open_ray_executor(cluster, plugins=[str(plugin)]) as executor:
        plugin.unlink()
        executor.submit(fetch_weights, BACKBONE).result()
        job = executor.submit(
            run_training_job, TrainingJob(candidate, 0, dataset, directory, "cpu"), monitored=True
        )
        before = wait_until(lambda: job.done() or read_training_record(directory))
        assert not job.done(), job.result()
        assert not (cluster.directory / "head" / "pixels" / Path(dataset.directory).name).exists()
        cluster.send_command("kill remote")
        training = job.result()
        assert executor.worker_count == 1

        # The recorded times would differ if those epochs had been trained again.
        assert training.history[: len(before.history)] == before.history
        assert read_training_record(directory) == training
        assert {file.name for file in directory.iterdir()} == {
            "model.json",
            "model.safetensors",
            "model.splits.json",
        }
        copy = cluster.directory / "head" / "pixels" / Path(dataset.directory).name / "train-64.rgb"
        first_stat = copy.stat()

        cluster.send_command("add remote 1")
        wait_until(lambda: executor.worker_count == 2)
    assert capsys.readouterr().out == ""
    with open_ray_executor(cluster) as executor:
        sizes = executor.map(sys.getsizeof, [(dataset,), (dataset,)])
        assert all(job.result() for job in sizes)
    assert copy.stat().st_ino == first_stat.st_ino  # it was uploaded only once


def test_runs_64_workers_concurrently(cluster, jobs, tmp_path):
    cluster.send_command("add large 62")
    try:
        with open_ray_executor(cluster, workers=64) as executor:
            trigger = tmp_path / "trigger"
            running = [
                executor.submit(jobs.wait_for_file, str(trigger), monitored=True) for _ in range(64)
            ]
            assert (executor.worker_count, executor.idle_count) == (64, 0)
            wait_until(lambda: all(job.progress for job in running))
            trigger.touch()
            assert len({job.result() for job in running}) == 64
    finally:
        cluster.send_command("kill large")


COORDINATOR_SCRIPT = """
import os, sys, time
from lpsearch.search.executors import open_executor
with open_executor("cpu", 1, 1, [], sys.argv[1]) as executor:
    print(executor.submit(os.getpid).result(), executor.submit(os.getppid).result(), flush=True)
    executor.submit(time.sleep, 600).result()
"""


def test_agent_and_worker_exit_when_coordinator_is_killed(cluster):
    command = [sys.executable, "-P", "-c", COORDINATOR_SCRIPT, cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as coordinator:
        worker, agent = map(int, coordinator.stdout.readline().split())
        coordinator.kill()
    wait_until(lambda: has_exited(worker) and has_exited(agent), 60)


def test_study_runs_on_cluster(cluster, tiny_data, tmp_path):
    flags = ["--data", tiny_data, "--trials", "2", "--epochs", "2", "--image-size", "64"]
    flags += ["--from-scratch", "--json", "--ray", cluster.address]
    command = [*COMMAND, "study", *flags]
    study = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert study.returncode == 0, study.stderr
    assert "2 Ray nodes" in study.stderr
    front = json.loads(study.stdout)
    assert front
    assert all(result["epochs"] == 2 and result["energy_mj"] > 0 for result in front)
    assert list(tmp_path.rglob("model.safetensors"))


def test_nodes_without_gpu_or_with_different_source_are_rejected(cluster, monkeypatch):
    from lpsearch.search.executors.ray_cluster import node_registry

    with (
        pytest.raises(InputError, match="has a GPU"),
        open_executor("cuda", 1, 1, [], cluster.address),
    ):
        pass
    # Patching the class itself could also change the actor that Ray sends to the nodes.
    agent = SimpleNamespace(get_software_version=lambda: "lpsearch 0 on Python 2.7")
    monkeypatch.setattr(node_registry, "NodeAgent", agent)
    with (
        pytest.raises(InputError, match=r"has lpsearch \w+ on Python 3.*2\.7"),
        open_ray_executor(cluster),
    ):
        pass


def test_unreachable_cluster_or_missing_ray_raises_input_error(monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        for ray_address, message in (
            (address, "No Ray cluster is reachable"),
            ("ray://head:1", "HOST:PORT"),
        ):
            with (
                pytest.raises(InputError, match=message),
                open_executor(None, 1, 1, [], ray_address),
            ):
                pass
        monkeypatch.setitem(sys.modules, "ray", None)
        with (
            pytest.raises(InputError, match=r"-m pip install .ray[<>]"),
            open_executor(None, 1, 1, [], address),
        ):
            pass
