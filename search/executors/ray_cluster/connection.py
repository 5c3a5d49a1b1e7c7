"""Connection to a Ray cluster, with errors that say how to fix a failure."""

import importlib.util
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from ....blocks.errors import InputError
from ....pipelines.utils.system import format_pip_command
from ..base import Executor
from ..resources import ResourceRequest

CONNECT_TIMEOUT_SECONDS = 5
# Ray reads these when it is imported.
RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds this machine's IP address from its route to a public DNS server. That is
    # unnecessary: a driver takes the address of the node that it runs on.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def open_ray_executor(
    address: str, device: str | None, request: ResourceRequest, plugins: Sequence[str]
) -> Iterator[Executor]:
    """Connect to the cluster at `address`, and yield an executor once its nodes are ready.

    See `open_executor` for the parameters.

    Raises:
        InputError: Ray is not installed, the cluster is unreachable, or its nodes are unsuitable.
    """
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"With --ray, --device must be cpu or cuda, but is {device}.")
    with _connect_driver(address):
        from .executor import RayExecutor

        with closing(RayExecutor(device, request, plugins)) as executor:
            executor.registry.wait_for_nodes()
            yield executor


@contextmanager
def _connect_driver(address: str) -> Iterator[None]:
    if not importlib.util.find_spec("ray"):
        raise InputError(f"--ray needs Ray, here and on every node: {format_pip_command('ray')}")
    if address != "auto":
        _check_reachable(address)
    os.environ.update(RAY_ENV)
    import ray
    from ray._private import worker as driver
    from ray.exceptions import RayError

    # Otherwise a lost node's log goes to stdout, among the results. Ray has no setting for this.
    driver._worker_logs_enabled = False
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, RayError) as error:
        ray.shutdown()
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip()}\n"
            "This machine must be one of its nodes, with the same Python and Ray. To join it "
            f"without training here: ray start --address {address} --num-cpus 0 --num-gpus 0"
        ) from error
    finally:
        if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` installs its own
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail fast, where `ray.init` would retry for minutes."""
    try:
        url = urlsplit(f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f"--ray must be the head node's HOST:PORT or `auto`, but is {address}.")
    try:
        socket.create_connection((host, port), CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise InputError(
            f"No Ray cluster is reachable at {address} ({error}). `ray start --head` starts one."
        ) from error
