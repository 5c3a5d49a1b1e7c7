"""Allocation of a machine's cores, memory and GPUs to workers."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

CPU_WORKER_BYTES = 2e9
GPU_WORKER_BYTES = 4e9  # of host memory, which holds the CUDA libraries
GPU_BYTES_PER_TRIAL = 6e9
MAX_TRIALS_PER_GPU = 4


class ResourceRequest(NamedTuple):
    """The caller's constraints on the worker count. See `open_executor`."""

    worker_count: int | None = None
    max_job_count: float = math.inf
    exclusive_device: bool = False


class WorkerAllocation(NamedTuple):
    """The worker slots of one machine.

    Attributes:
        worker_count: Number of slots.
        thread_count: Number of compute threads per worker.
        gpu_count: Number of GPUs, which are assigned to the slots round-robin.
    """

    worker_count: int
    thread_count: int
    gpu_count: int = 0

    @property
    def jobs_per_device(self) -> int:
        """Number of slots on the most loaded device."""
        return math.ceil(self.worker_count / max(self.gpu_count, 1))

    def get_device_index(self, slot_index: int) -> int:
        """Return the index of the GPU assigned to `slot_index`, or 0 on the CPU."""
        return slot_index % max(self.gpu_count, 1)

    def get_env(self, slot_index: int) -> dict[str, str]:
        """Return the environment variables that confine a worker to slot `slot_index`."""
        env = {"OMP_NUM_THREADS": str(self.thread_count), "OPENBLAS_NUM_THREADS": "1"}
        if self.gpu_count > 1:  # each worker sees one GPU, so "cuda:0" is valid for every job
            visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu_ids = visible_devices.split(",") if visible_devices else range(self.gpu_count)
            env["CUDA_VISIBLE_DEVICES"] = str(gpu_ids[self.get_device_index(slot_index)]).strip()
        return env


def allocate_workers(
    request: ResourceRequest, core_count: int, memory_bytes: float, gpu_bytes: Sequence[float] = ()
) -> WorkerAllocation:
    """Allocate as many workers as fit, since small networks gain little from a second thread.

    Args:
        request: Constraints on the worker count.
        core_count: Usable physical cores. Each worker gets at least one.
        memory_bytes: Usable host memory.
        gpu_bytes: Memory of each GPU, or empty to train on the CPU.
    """
    gpu_count = len(gpu_bytes)
    if request.worker_count or request.exclusive_device:
        limit = request.worker_count or gpu_count
    elif gpu_count:
        host_limit = min(core_count, memory_bytes // GPU_WORKER_BYTES)
        # If the host allows it, every GPU gets the same number of workers.
        per_gpu = min(min(gpu_bytes) // GPU_BYTES_PER_TRIAL, host_limit // gpu_count)
        limit = min(host_limit, gpu_count * max(1, min(per_gpu, MAX_TRIALS_PER_GPU)))
    else:
        limit = memory_bytes // CPU_WORKER_BYTES
    worker_count = max(1, int(min(limit, core_count, request.max_job_count)))
    return WorkerAllocation(worker_count, core_count // worker_count, min(gpu_count, worker_count))
