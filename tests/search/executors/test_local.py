"""`LocalExecutor`, with real worker processes."""

import ctypes
import errno
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
import torch

from lpsearch.blocks import InputError
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.search import parse_duration
from lpsearch.search.executors import JobError, WorkerError, open_executor
from lpsearch.search.executors.local import LocalExecutor
from lpsearch.search.executors.resources import WorkerAllocation

from ...support.process_helpers import has_exited, posix_only, wait_until
from ...support.process_helpers import jobs as jobs

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full or prctl")


def open_local_executor(worker_count, gpu_count=0, plugins=()):
    return closing(LocalExecutor("cpu", WorkerAllocation(worker_count, 1, gpu_count), plugins))


def test_exception_fails_only_its_own_job():
    with open_executor("cpu", 1, 9, []) as executor:
        first = executor.submit(os.getpid)
        valid, invalid = executor.map(parse_duration, [("1m",), ("soon",)])
        assert valid.result() == 60
        assert isinstance(invalid.exception(), InputError)
        with pytest.raises(JobError, match="ZeroDivisionError"):
            executor.submit(divmod, 1, 0).result()
        assert executor.submit(os.getpid).result() == first.result()
        assert (executor.idle_count, executor.describe()) == (1, "1 at a time on cpu")
    assert has_exited(first.result())


@posix_only
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((os._exit, 3), "exit code 3"),
        ((ctypes.string_at, 0), "SIGSEGV"),
        ((signal.raise_signal, 9), "SIGKILL.*memory"),
    ],
)
def test_worker_crash_fails_only_its_own_job(jobs, call, cause):
    with open_local_executor(2) as executor:
        other_job = executor.submit(jobs.run_steps, 5, 0.1, monitored=True)
        crashed, queued = executor.submit(*call), executor.submit(abs, -1)
        with pytest.raises(WorkerError, match=cause):
            crashed.result()
        assert queued.result() == 1
        assert other_job.result()


@linux_only
@pytest.mark.parametrize("wrapped", [False, True])
def test_full_disk_raises_os_error_instead_of_job_error(jobs, wrapped):
    with open_local_executor(1) as executor:
        error = executor.submit(jobs.write_to_full_disk, wrapped).exception()
    assert isinstance(error, OSError)
    assert error.errno == errno.ENOSPC


def test_broken_plugin_raises_input_error(tmp_path):
    (plugin := tmp_path / "mine.py").write_text("1 / 0")
    with (
        open_local_executor(1, plugins=[str(plugin)]) as executor,
        pytest.raises(InputError, match=r"mine\.py"),
    ):
        executor.submit(abs, 1).result()


@pytest.mark.slow
def test_pause_suspends_running_and_queued_jobs_without_timing_out(jobs, monkeypatch):
    monkeypatch.setenv("LPSEARCH_PATIENCE", "0.3")
    with open_local_executor(2) as executor:
        training = executor.submit(jobs.run_steps, 100, 0.01, monitored=True)
        wait_until(lambda: training.progress)
        with executor.pause_workers(), executor.pause_workers():
            before, queued = training.progress, executor.submit(abs, -1)
            time.sleep(2)
            assert (training.progress, queued.done()) == (before, False)
        assert training.result()
        assert queued.result() == 1


def test_hung_jobs_are_killed_and_do_not_block_pause(jobs, monkeypatch):
    monkeypatch.setenv("LPSEARCH_PATIENCE", "0.1")
    with open_local_executor(2) as executor:
        executor.map(time.sleep, [(0.1,)] * 2)
        spinning = executor.submit(jobs.spin_after_step, monitored=True)
        blocked = executor.submit(time.sleep, 600)
        wait_until(lambda: spinning.progress)
        with executor.pause_workers():
            pass
        assert "hung after 2.5 epochs" in str(spinning.exception(5))
        assert "hung before any training step" in str(blocked.exception(5))
        assert not isinstance(blocked.exception(), WorkerError)  # which would be retried
        assert executor.submit(abs, -1).result() == 1


@pytest.mark.slow
def test_image_reads_count_as_heartbeats(jobs, monkeypatch, tiny_data):
    dataset = cache_images(load_dataset(tiny_data), [32], ["val"])
    with open_local_executor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == 1
        # Set only now, because importing torch exceeds it.
        monkeypatch.setattr(executor, "_hang_timeout", 0.6)
        assert (
            executor.submit(jobs.read_images_slowly, dataset, 3, monitored=True).exception() is None
        )


def test_cancel_jobs_fails_running_and_queued_jobs():
    with open_local_executor(1) as executor:
        canceled = [executor.submit(time.sleep, 600) for _ in range(2)]
        executor.cancel_jobs()
        assert all("canceled" in str(job.exception(0)) for job in canceled)
        assert executor.submit(abs, -1).result() == 1


def test_worker_restarts_after_memory_growth(jobs):
    with open_local_executor(1) as executor:
        pids = [job.result() for job in executor.map(jobs.leak_memory, [(0,), (1,), (520,), (0,)])]
    assert pids[0] == pids[1] == pids[2] != pids[3]


def test_freed_memory_does_not_restart_a_worker(jobs):
    with open_local_executor(1) as executor:
        results = [job.result() for job in executor.map(jobs.allocate_and_free, [(0,), (600,)] * 2)]
    assert len({pid for pid, _ in results}) == 1


def test_worker_start_and_death_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "lpsearch"), open_local_executor(1) as executor:
        pid = executor.submit(os.getpid).result()
        executor.submit(os._exit, 3).exception()
    assert f"Started worker {pid}" in caplog.text
    assert f"Worker {pid} exited: The worker died with exit code 3." in caplog.text


@posix_only
def test_worker_restarts_leak_no_file_descriptors():
    with open_local_executor(1) as executor:
        executor.submit(os._exit, 1).exception()
        descriptor_count = psutil.Process().num_fds()
        executor.map(os._exit, [(1,)] * 5)
        assert psutil.Process().num_fds() <= descriptor_count


def test_workers_get_one_gpu_each_round_robin(jobs, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with open_local_executor(4, gpu_count=2) as executor:
        with executor.pause_workers():  # so that all start together
            device_jobs = [executor.submit(os.getenv, "CUDA_VISIBLE_DEVICES") for _ in range(4)]
        assert [job.result() for job in device_jobs] == ["3", "5", "3", "5"]
        assert (executor.jobs_per_device, executor.describe()) == (2, "4 at a time on 2 GPUs")


COORDINATOR_SCRIPT = """
import os, sys, time, worker_jobs
from lpsearch.search.executors import open_executor
with open_executor("cpu", 1, 1, []) as executor:
    pid = executor.submit(os.getpid).result()
    job = executor.submit(worker_jobs.hold_gil, monitored=True)
    while not job.progress:
        time.sleep(0.05)
    print(pid, flush=True)
    job.result()
"""


@linux_only
def test_hung_worker_exits_when_coordinator_is_killed(jobs):
    command = [sys.executable, "-P", "-c", COORDINATOR_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as coordinator:
        worker = int(coordinator.stdout.readline())
        coordinator.kill()
    wait_until(lambda: has_exited(worker), 10)


def test_package_import_loads_neither_torch_nor_ray():
    program = "import sys, lpsearch.search.executors; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", program]).strip() == b"set()"
