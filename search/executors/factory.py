"""Selection of the executor and its devices."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing

from ...pipelines.utils.system import get_core_count, get_memory_limit
from .base import Executor
from .local import LocalExecutor
from .resources import ResourceRequest, allocate_workers


def open_executor(
    device: str | None,
    worker_count: int | None,
    max_job_count: float,
    plugins: Sequence[str],
    ray_address: str | None = None,
    *,
    exclusive_device: bool = False,
) -> AbstractContextManager[Executor]:
    """Open an executor on this machine or on a Ray cluster.

    Args:
        device: A `--device` value. None selects every GPU, or the CPU if there is none.
        worker_count: Number of workers. None selects as many as cores and memory allow.
        max_job_count: Upper bound on concurrent jobs, which may be infinite.
        plugins: Paths of the plugin files that each worker loads.
        ray_address: The head node's `HOST:PORT`, or "auto". None selects this machine.
        exclusive_device: Run one worker per device, unless `worker_count` is given.

    Raises:
        InputError: The device or the cluster is unavailable, or `LPSEARCH_PATIENCE` is invalid.
    """
    request = ResourceRequest(worker_count, max_job_count, exclusive_device)
    if ray_address:
        from .ray_cluster.connection import open_ray_executor

        return open_ray_executor(ray_address, device, request, plugins)
    gpu_bytes: list[int] = []
    if device != "cpu":
        from ...pipelines.models.device import get_gpu_memory_sizes, select_device

        gpu_bytes, device = get_gpu_memory_sizes(device), select_device(device)
        if device == "mps":  # it has no dedicated memory from which to derive a worker count
            request = request._replace(exclusive_device=True)
    allocation = allocate_workers(request, get_core_count(), get_memory_limit(), gpu_bytes)
    return closing(LocalExecutor(device, allocation, plugins))
