"""The coordinator's handle on one node."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ....blocks.errors import InputError
from ..resources import ResourceRequest, WorkerAllocation
from .agent import NodeAgent

CHUNK_BYTES = 16 << 20
EXTRA_CONCURRENCY = 4  # actor calls in addition to the one that each job has in flight

_AgentActor: Any = ray.remote(NodeAgent)

type NodeInfo = Mapping[str, Any]
"""An entry of `ray.nodes()`."""

type Plugin = tuple[str, bytes]
"""The name and the content of a plugin file."""


class NodeLostError(Exception):
    """The node, or the agent on it, died or is unreachable."""


def count_resource(info: NodeInfo, resource: str) -> int:
    """Return how much of `resource`, "CPU" or "GPU", the node `info` declares to Ray."""
    return int(info["Resources"].get(resource, 0))


class Node:
    """Starts an agent that reserves the whole node `info`, as soon as that is free.

    Attributes:
        is_local: Whether the coordinator runs on this node.
        allocation: The node's worker slots, of which there are none until `open` returns.
        job_count: Number of slots in use.
    """

    def __init__(self, info: NodeInfo, device: str) -> None:
        self.name: str = info["NodeManagerHostname"]
        self.is_local = info["NodeID"] == ray.get_runtime_context().get_node_id()
        self.allocation, self.job_count = WorkerAllocation(0, 0), 0
        self.scratch_directory = self.image_cache = self.hub_cache = ""  # paths on the node
        self._device, self._core_count = device, count_resource(info, "CPU")
        self._cached_paths: set[str] = set()
        self._cache_lock = threading.Lock()
        self._agent = _AgentActor.options(
            num_cpus=self._core_count,
            num_gpus=0 if device == "cpu" else count_resource(info, "GPU"),
            max_concurrency=self._core_count + EXTRA_CONCURRENCY,
            scheduling_strategy=NodeAffinitySchedulingStrategy(info["NodeID"], soft=False),
        ).remote()

    def open(self, version: str, request: ResourceRequest, plugins: Sequence[Plugin]) -> None:
        """Upload `plugins`, and start the node's executor with the workers of `request`.

        Raises:
            InputError: The node's software differs from the coordinator's `version`.
            NodeLostError: The node was lost meanwhile.
        """
        try:
            node_version = self.call("get_software_version")
        except NodeLostError as error:
            if not getattr(error.__cause__, "actor_init_failed", False):
                raise
            node_version = f"no working lpsearch ({str(error).strip().splitlines()[-1]})"
        if node_version != version:
            raise InputError(
                f"The Ray node {self.name} has {node_version}, and this machine has {version}. "
                "Install the same version on every node, in the environment of its `ray start`."
            )
        self.scratch_directory, self.image_cache = self.call("get_directories")
        self.hub_cache = f"{self.scratch_directory}/hub"
        paths = []
        for index, (name, source) in enumerate(plugins):
            paths.append(f"{self.scratch_directory}/plugins/{index}/{name}")
            self.call("write_chunk", paths[-1], 0, source, True)
        env = {name: value for name, value in os.environ.items() if name.startswith("LPSEARCH_")}
        env.pop("LPSEARCH_CACHE", None)
        env |= {"HF_HUB_CACHE": self.hub_cache, "HF_HUB_OFFLINE": "1"}
        arguments = self._device, request, self._core_count, paths, env
        self.allocation = self.call("start_executor", *arguments)

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Call `method` of the `NodeAgent`, and return its result or raise its exception.

        Raises:
            NodeLostError: The agent died, or did not respond within `timeout` seconds.
        """
        try:
            return ray.get(getattr(self._agent, method).remote(*arguments), timeout=timeout)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise NodeLostError(str(error)) from error

    def upload_file(self, path: Path, remote_path: str, before_chunk: Callable[[], None]) -> None:
        """Copy `path` to `remote_path`. `before_chunk` may block or raise to pause or abort."""
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, max(size, 1), CHUNK_BYTES):
                before_chunk()
                is_last = offset + CHUNK_BYTES >= size
                self.call("write_chunk", remote_path, offset, file.read(CHUNK_BYTES), is_last)

    def cache_file(self, path: Path, remote_path: str, before_chunk: Callable[[], None]) -> None:
        """Upload an immutable file as `upload_file` does, unless the node already has it."""
        with self._cache_lock:
            is_cached = remote_path in self._cached_paths
            if not (is_cached or self.call("has_file", remote_path, path.stat().st_size)):
                self.upload_file(path, remote_path, before_chunk)
            self._cached_paths.add(remote_path)

    def close(self, timeout: float) -> None:
        """Give the agent `timeout` seconds to clean up, and then kill it."""
        with suppress(NodeLostError):
            self.call("close", timeout=timeout)
        ray.kill(self._agent)
