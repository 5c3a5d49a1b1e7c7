"""Cluster membership, and the assignment of jobs to nodes."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import ray

from ....blocks.errors import InputError
from ..job import build_cancellation_error
from ..resources import ResourceRequest
from .agent import NodeAgent
from .node import Node, NodeInfo, NodeLostError, count_resource

REFRESH_INTERVAL_SECONDS = 5
STRAGGLER_TIMEOUT_SECONDS = 20  # then a study starts without the nodes that other Ray jobs hold
NO_NODE_TIMEOUT_SECONDS = 600
CLOSE_TIMEOUT_SECONDS = 3

logger = logging.getLogger(__name__)


class NodeRegistry:
    """Tracks the usable nodes as they join and leave. See `open_executor` for the parameters."""

    def __init__(
        self, device: str | None, request: ResourceRequest, plugins: Sequence[str]
    ) -> None:
        has_gpus = any(count_resource(info, "GPU") for info in ray.nodes() if info["Alive"])
        self.device = "cuda:0" if device == "cuda" or (device is None and has_gpus) else "cpu"
        self._resource = "CPU" if self.device == "cpu" else "GPU"
        self._request, self._version = request, NodeAgent.get_software_version()
        # Read now, so that a node that joins later runs the same code.
        self._plugins = [(path.name, path.read_bytes()) for path in map(Path, plugins)]
        self._nodes: dict[str, Node] = {}  # by Ray's node ID, including those not yet open
        self._open_errors: list[Exception] = []
        self._has_started = False
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._refresh_thread = threading.Thread(target=self._refresh_periodically, daemon=True)

    @property
    def nodes(self) -> list[Node]:
        """The nodes that are ready to run jobs."""
        return [node for node in self._nodes.copy().values() if node.allocation.worker_count]

    def wait_for_nodes(self) -> None:
        """Block until the current nodes are ready. Later ones are added in the background.

        Raises:
            InputError: No node is usable or becomes free, or a node has different software.
        """
        self._refresh_nodes()
        if not self._nodes:
            raise InputError(
                f"No node of the Ray cluster has a {self._resource}. See `ray status`."
            )
        self._refresh_thread.start()
        start_time = time.monotonic()
        with self._changed:
            while not (self.nodes or self._open_errors):
                self._wait_for_change(start_time)
            self._changed.wait_for(
                lambda: self._open_errors or len(self.nodes) == len(self._nodes),
                STRAGGLER_TIMEOUT_SECONDS,
            )
        if self._open_errors:
            raise self._open_errors[0]
        self._has_started = True

    @contextmanager
    def acquire_slot(self, canceled: threading.Event) -> Iterator[Node]:
        """Wait for a slot on the least loaded node, which is removed if it is lost in the context.

        Raises:
            WorkerError: `canceled` was set while no slot was free.
            InputError: The cluster had no node for `NO_NODE_TIMEOUT_SECONDS`.
        """
        with self._changed:
            last_seen_at = time.monotonic()
            while not (free := [n for n in self.nodes if n.job_count < n.allocation.worker_count]):
                if canceled.is_set():
                    raise build_cancellation_error()
                last_seen_at = time.monotonic() if self.nodes else last_seen_at
                self._wait_for_change(last_seen_at)
            node = min(free, key=lambda n: (n.job_count / n.allocation.worker_count, n.is_local))
            node.job_count += 1
        try:
            yield node
        except NodeLostError:
            self._remove_node(node)
            raise
        finally:
            with self._changed:
                node.job_count -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Stop tracking the cluster, and close all nodes concurrently."""
        self._closed.set()
        if self._refresh_thread.is_alive():
            self._refresh_thread.join()
        with ThreadPoolExecutor(max(len(self._nodes), 1)) as threads:
            for node in self._nodes.copy().values():
                threads.submit(node.close, CLOSE_TIMEOUT_SECONDS)

    def _wait_for_change(self, no_node_since: float) -> None:
        if time.monotonic() - no_node_since > NO_NODE_TIMEOUT_SECONDS:
            raise InputError(
                f"The Ray cluster has had no free node for {NO_NODE_TIMEOUT_SECONDS // 60} "
                "minutes. See `ray status`. Run the same command again to resume."
            )
        self._changed.wait(0.5)

    def _refresh_periodically(self) -> None:
        while not self._closed.wait(REFRESH_INTERVAL_SECONDS):
            self._refresh_nodes()

    def _refresh_nodes(self) -> None:
        usable = {info["NodeID"]: info for info in ray.nodes() if self._is_usable(info)}
        for node_id, node in self._nodes.copy().items():
            if node_id not in usable:
                self._remove_node(node)
        total_cores = sum(count_resource(info, "CPU") for info in usable.values())
        for node_id in usable.keys() - self._nodes.keys():
            request, fraction = self._request, count_resource(usable[node_id], "CPU") / total_cores
            if request.worker_count:
                request = request._replace(worker_count=math.ceil(request.worker_count * fraction))
            self._nodes[node_id] = node = Node(usable[node_id], self.device)
            threading.Thread(target=self._open_node, args=(node, request), daemon=True).start()

    def _is_usable(self, info: NodeInfo) -> bool:
        return info["Alive"] and all(count_resource(info, name) for name in ("CPU", self._resource))

    def _open_node(self, node: Node, request: ResourceRequest) -> None:
        try:
            node.open(self._version, request, self._plugins)
            logger.info("The Ray node %s joined with %s", node.name, node.allocation)
        except NodeLostError:
            self._remove_node(node)
        except Exception as error:
            self._open_errors.append(error)
            if self._has_started:  # a running study is not aborted for one node
                logger.warning("The Ray node %s is excluded: %s", node.name, error)
                node.close(CLOSE_TIMEOUT_SECONDS)
        with self._changed:
            self._changed.notify_all()

    def _remove_node(self, node: Node) -> None:
        """If only the node's agent died, the next refresh starts another."""
        with self._changed:
            for node_id in [key for key, known in self._nodes.copy().items() if known is node]:
                del self._nodes[node_id]
                node.close(timeout=0)
                if node.allocation.worker_count and not self._closed.is_set():
                    logger.warning("Lost the Ray node %s. Its jobs resume elsewhere.", node.name)
