"""Execution of jobs on Ray nodes, with a retry on another node if one is lost."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ....blocks.backbones.timm_models import fetch_weights
from ....pipelines.utils.formatting import pluralize
from ..base import Executor, wait_for_jobs
from ..job import Job, JobCall, Outcome, WorkerError, build_cancellation_error
from ..resources import ResourceRequest
from .agent import JobStatus
from .node import Node, NodeLostError
from .node_registry import NodeRegistry
from .staging import JobStaging, fetch_weight_files

# A node that shuts down may kill its workers first and still report their deaths. After this delay
# the loss of the node is detected instead, and the job is retried.
NODE_SHUTDOWN_SECONDS = 2
MAX_ATTEMPTS_WITHOUT_OUTPUT = 5  # then the job itself may be what brings its nodes down


@dataclass(eq=False)
class _RemoteJob:
    job: Job[Any]
    call: JobCall
    canceled: threading.Event = field(default_factory=threading.Event)
    attempts_without_output: int = 0


class RayExecutor(Executor):
    """Runs jobs on a Ray cluster. Each job has a thread here, which polls its node.

    See `open_executor` for the parameters.
    """

    def __init__(
        self, device: str | None, request: ResourceRequest, plugins: Sequence[str]
    ) -> None:
        self.registry = NodeRegistry(device, request, plugins)
        super().__init__(self.registry.device)
        self._max_workers = min(request.worker_count or math.inf, request.max_job_count)
        self._remote_jobs: set[_RemoteJob] = set()
        self._weight_files: dict[str, Path] = {}
        self._transfers_allowed = threading.Event()
        self._transfers_allowed.set()

    @property
    def worker_count(self) -> int:
        slot_count = sum(node.allocation.worker_count for node in self.registry.nodes)
        return max(1, int(min(slot_count, self._max_workers)))

    @property
    def jobs_per_device(self) -> int:
        return max((node.allocation.jobs_per_device for node in self.registry.nodes), default=1)

    def describe(self) -> str:
        nodes = self.registry.nodes
        gpu_count = sum(node.allocation.gpu_count for node in nodes)
        devices = pluralize(gpu_count, "GPU") if gpu_count else "the CPUs"
        return f"{self.worker_count} at a time on {devices} of {pluralize(len(nodes), 'Ray node')}"

    @contextmanager
    def pause_workers(self) -> Iterator[None]:
        """Pause the local node and all file transfers, which use its CPU. Other nodes continue."""
        with ExitStack() as stack:
            if self._transfers_allowed.is_set():
                self._transfers_allowed.clear()
                stack.callback(self._transfers_allowed.set)
            for node in self.registry.nodes:
                if node.is_local:
                    stack.callback(_call_unless_lost, node, "resume_workers")
                    _call_unless_lost(node, "pause_workers")
            yield

    def cancel_jobs(self) -> None:
        wait_for_jobs(self._request_cancellation())

    def close(self) -> None:
        jobs = self._request_cancellation()
        self.registry.close()  # also unblocks calls to a node that no longer responds
        wait_for_jobs(jobs)

    def _request_cancellation(self) -> list[Job[Any]]:
        remote_jobs = self._remote_jobs.copy()
        for remote in remote_jobs:
            remote.canceled.set()
        return [remote.job for remote in remote_jobs]

    def _start(self, job: Job[Any], call: JobCall) -> None:
        self._remote_jobs.add(remote := _RemoteJob(job, call))
        threading.Thread(target=self._complete_job, args=(remote,), daemon=True).start()

    def _complete_job(self, remote: _RemoteJob) -> None:
        try:
            result = self._run_with_retries(remote)
        except Exception as error:
            remote.job.set_exception(error)
        else:
            remote.job.set_result(result)
        self._remote_jobs.discard(remote)

    def _run_with_retries(self, remote: _RemoteJob) -> Any:
        if remote.call.function is fetch_weights:  # runs here, because nodes are often offline
            return self._weight_files.update(fetch_weight_files(*remote.call.arguments))
        while (attempts := remote.attempts_without_output) < MAX_ATTEMPTS_WITHOUT_OUTPUT:
            if remote.canceled.is_set():
                raise build_cancellation_error()
            with suppress(NodeLostError), self.registry.acquire_slot(remote.canceled) as node:
                return self._run_on_node(remote, node)
        raise WorkerError(f"{attempts} consecutive nodes were lost while they ran this job.")

    def _run_on_node(self, remote: _RemoteJob, node: Node) -> Any:
        before_transfer = partial(self._wait_until_transfers_allowed, remote.canceled)
        staging = JobStaging(node, before_transfer)
        try:
            for name, path in self._weight_files.copy().items():
                node.cache_file(path, f"{node.hub_cache}/{name}", before_transfer)
            staging.start_job(remote.call)
            remote.attempts_without_output += 1
            outcome = _poll_until_done(remote, node, staging)
            if isinstance(outcome, bytes):
                return staging.unpickle_result(outcome)
            if isinstance(outcome, WorkerError):
                time.sleep(NODE_SHUTDOWN_SECONDS)
            elif isinstance(outcome, OSError):
                outcome.filename = f"{node.name}:{outcome.filename or node.scratch_directory}"
            raise outcome
        finally:
            node.call("discard_job", staging.directory)

    def _wait_until_transfers_allowed(self, canceled: threading.Event) -> None:
        while not (canceled.is_set() or self._transfers_allowed.wait(0.5)):
            pass
        if canceled.is_set():
            raise build_cancellation_error()


def _poll_until_done(remote: _RemoteJob, node: Node, staging: JobStaging) -> Outcome:
    while not remote.canceled.is_set():
        status: JobStatus = node.call("poll_job", staging.directory)
        remote.job.progress = status.progress or remote.job.progress
        if staging.download_changes(status.files):
            remote.attempts_without_output = 0
        if status.outcome is not None:
            return status.outcome
    raise build_cancellation_error()


def _call_unless_lost(node: Node, method: str) -> None:
    with suppress(NodeLostError):  # a lost node has no workers to pause or resume
        node.call(method)
