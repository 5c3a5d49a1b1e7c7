"""Jobs for executor tests. Workers import this file as a top-level module, from PYTHONPATH."""

import ctypes
import os
import signal
import time
from pathlib import Path

_leaked_buffers = []


def run_steps(step_count, step_seconds, monitor):
    for step in range(1, step_count + 1):
        time.sleep(step_seconds)
        if not monitor.report_progress(step):
            monitor.wait_until_resumed()
    return os.getpid()


def spin_after_step(monitor):
    monitor.report_progress(2.5)
    while True:
        pass


def spin_ignoring_sigusr1(monitor):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    spin_after_step(monitor)


def raise_chained_error():
    raise RuntimeError("outer") from KeyError("größe")


def hold_gil(monitor):
    monitor.report_progress(1)
    ctypes.PyDLL(None).sleep(600)


def leak_memory(megabytes):
    _leaked_buffers.append(b"x" * (megabytes * 10**6))
    return os.getpid()


def allocate_and_free(megabytes):
    from lpsearch.pipelines.models.device import configure_training_process

    configure_training_process(1)
    return os.getpid(), len(b"x" * (megabytes * 10**6))


def write_to_full_disk(wrapped):
    try:
        Path("/dev/full").write_bytes(b"x")
    except OSError as error:
        if wrapped:
            raise RuntimeError(f"Error while serializing: {error}") from None
        raise


def read_images_slowly(dataset, seconds, monitor):
    monitor.report_progress(1)
    split, deadline = dataset.open_split("val", 32), time.monotonic() + seconds
    while time.monotonic() < deadline:
        split.get_image(0)


def wait_for_file(name, monitor):
    """`name` is a string, because a `Path` would be copied to the Ray node."""
    step = 0
    while not Path(name).exists():
        time.sleep(0.1)
        if not monitor.report_progress(step := step + 1):
            monitor.wait_until_resumed()
    return get_node_name(), os.getpid()


def move_to_uppercase(directory, output_path):
    """Read, delete and write staged files. Also return a file that exists only on the node."""
    text = (directory / "deep" / "in.txt").read_text()
    (directory / "deep" / "in.txt").unlink()
    output_path.write_text(text.upper())
    node_file = Path(os.environ["LPSEARCH_CACHE"], "node.txt")
    node_file.write_text("from the node")
    return {"output": output_path, "node_file": node_file, "remote_directory": str(directory)}


def get_node_name():
    return Path(os.environ["LPSEARCH_CACHE"]).name
