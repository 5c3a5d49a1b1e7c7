"""Worker allocation and hang detection."""

import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines.utils.system import get_memory_limit
from lpsearch.search.executors import factory, open_executor
from lpsearch.search.executors.resources import ResourceRequest, allocate_workers
from lpsearch.search.executors.watchdog import Watchdog

from ...support import fake_meters


@pytest.mark.parametrize(
    ("resource_request", "core_count", "gigabytes", "gpu_gigabytes", "expected"),
    [
        (ResourceRequest(), 16, 64, [], (16, 1, 0)),
        (ResourceRequest(), 16, 8, [], (4, 4, 0)),
        (ResourceRequest(), 4, 1, [], (1, 4, 0)),
        (ResourceRequest(max_job_count=2), 16, 64, [], (2, 8, 0)),
        (ResourceRequest(worker_count=999), 4, 1, [], (4, 1, 0)),
        (ResourceRequest(exclusive_device=True), 16, 64, [], (1, 16, 0)),
        (ResourceRequest(), 16, 128, [80, 80], (8, 2, 2)),
        (ResourceRequest(), 16, 128, [80, 12], (4, 4, 2)),
        (ResourceRequest(), 16, 128, [4], (1, 16, 1)),
        (ResourceRequest(), 7, 128, [80, 80], (6, 1, 2)),
        (ResourceRequest(), 2, 128, [80] * 4, (2, 1, 2)),
        (ResourceRequest(exclusive_device=True), 16, 128, [80, 80], (2, 8, 2)),
    ],
)
def test_allocation_respects_request_cores_and_memory(
    resource_request, core_count, gigabytes, gpu_gigabytes, expected
):
    assert (
        allocate_workers(
            resource_request, core_count, gigabytes * 1e9, [size * 1e9 for size in gpu_gigabytes]
        )
        == expected
    )


@pytest.mark.parametrize(
    ("device", "job_device", "description"),
    [
        (None, "cuda:0", "8 at a time on 2 GPUs"),
        ("cuda", "cuda:0", "8 at a time on 2 GPUs"),
        ("cuda:1", "cuda:1", "4 at a time on cuda:1"),
        ("cpu", "cpu", "16 at a time on cpu"),
    ],
)
def test_all_gpus_are_used_unless_device_names_one(monkeypatch, device, job_device, description):
    fake_meters.install_cuda_gpus(monkeypatch, (8, 6), (8, 6))
    monkeypatch.setattr(factory, "get_core_count", lambda: 16)
    monkeypatch.setattr(factory, "get_memory_limit", lambda: 64e9)
    with open_executor(device, None, 100, []) as executor:
        assert (executor.device, executor.describe()) == (job_device, description)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "1000\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        },
    ],
)
def test_memory_limit_respects_cgroup(tmp_path, files):
    assert get_memory_limit(tmp_path) > 1e8
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_memory_limit(tmp_path) == 1000


def count_seconds_until_expiry(watchdog, cpu_fraction):
    seconds = 0
    while not watchdog.is_expired:
        watchdog.tick(1, cpu_fraction)
        seconds += 1
    return seconds - 1


@pytest.mark.parametrize(
    ("step_seconds", "cpu_fraction", "expected_timeout"),
    [([], 1, 300), ([1], 1, 60), ([1], 8, 60), ([1], 0.5, 120), ([1], 0, 240), ([1, 30], 1, 300)],
)
def test_watchdog_timeout_grows_with_slow_steps_and_cpu_contention(
    step_seconds, cpu_fraction, expected_timeout
):
    watchdog = Watchdog(60)
    for seconds in step_seconds:
        watchdog.tick(seconds, seconds)
        watchdog.record_step()
    assert count_seconds_until_expiry(watchdog, cpu_fraction) == expected_timeout


def test_non_numeric_hang_timeout_is_rejected(monkeypatch):
    monkeypatch.setenv("LPSEARCH_PATIENCE", "long")
    with pytest.raises(InputError, match="LPSEARCH_PATIENCE"):
        open_executor("cpu", 1, 1, [])
