"""Runs workloads on the target, and measures their latency and power one window at a time."""

from __future__ import annotations

import math
import os
import statistics
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ....blocks.errors import InputError
from ...runtimes.registry import Runtime, get_file_runtime, import_runtime, list_installed_runtimes
from .machine import get_machine_name, parse_gpu_index, read_system_cpu_seconds
from .meters.base import Meter, MeterUnavailableError, repeat_step
from .meters.discovery import find_meter
from .meters.estimate import CpuTimeEstimator, measure_clock_resolution

if TYPE_CHECKING:
    from ...runtimes.session import InferenceSession

# Takes an inference count, and returns when that many inferences have finished.
Workload = Callable[[int], None]

CUDA_GRAPH = "cuda-graph"
REPLAY_BATCH_S = 0.02  # much longer than the GPU's idle time between two batches
MAX_BACKGROUND_CORES = 0.3  # above the load of an otherwise idle desktop
CPU_TIME_TOLERANCE_S = 0.02  # the kernel counts system CPU time in ticks
MAX_PREEMPTED_FRACTION = 0.2  # of a window's wall time


@contextmanager
def _wrap_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise InputError(f"Cannot run {name}: {error}") from error


def _find_opencv_error() -> str | None:
    """Return why the exported detector's resizing and NMS cannot run here, or None if they can."""
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        return f"OpenCV is required: pip install opencv-python-headless ({error})"
    return None


class BenchmarkRunner:
    """Holds a meter and a list of workloads, which are indexed in the order of loading.

    Arguments and results are JSON values, except in `load_cuda_graph`, so that a
    `RemoteBenchmarkRunner` can forward the calls. Loading raises `InputError` for a model that
    the runtime cannot run.

    Args:
        device: "cpu" or "cuda:N".
        provider: An execution provider as in `--provider`, or `CUDA_GRAPH`.
        threads: The number of inference threads.
        meter_mode: "auto" for the device's meter, or the CPU-time estimate if it has none;
            "estimate" to force the estimate; "none" if the caller reads a power log.

    Raises:
        InputError: `threads` exceeds the CPU count, `provider` is missing, or a GPU has no meter.
    """

    def __init__(self, device: str, provider: str, threads: int, meter_mode: str) -> None:
        import numpy  # noqa: F401 (every runtime needs it, so a missing one is reported at once)

        cpu_count = os.cpu_count() or 1
        if threads > cpu_count:
            raise InputError(f"--threads {threads} exceeds the target's CPU count, {cpu_count}.")
        if provider not in ("cpu", CUDA_GRAPH):
            import_runtime(Runtime.ONNX_RUNTIME).require_provider(provider)
        self._provider, self._threads = provider, threads
        self._is_cpu, self._gpu_index = device == "cpu", parse_gpu_index(device)
        # Single-threaded inference runs on the calling thread, so other threads can be excluded.
        self._cpu_clock = time.thread_time if threads == 1 else time.process_time
        self._cpu_resolution_s = measure_clock_resolution(self._cpu_clock)
        self._workloads: list[tuple[Workload, int]] = []  # each with its inferences per step
        self._session_cache: dict[str, InferenceSession] = {}
        self._frame_cache: dict[tuple[int, int], Any] = {}
        self._on_unload = ExitStack()
        self._meter = None if meter_mode == "none" else self._open_meter(device, meter_mode)
        # Any background load adds to a meter's reading, but to CPU time only once cores are scarce.
        spare_cores = cpu_count / 4 if isinstance(self._meter, CpuTimeEstimator) else 0
        self._max_background_cores = max(MAX_BACKGROUND_CORES, spare_cores)

    def _open_meter(self, device: str, meter_mode: str) -> Meter:
        try:
            return find_meter(device, force_estimate=meter_mode == "estimate")
        except MeterUnavailableError as error:
            if self._is_cpu:
                return CpuTimeEstimator(str(error), self._cpu_clock, self._threads)
            raise InputError(
                f"{device} has no meter, and GPU energy cannot be estimated from CPU time. {error}"
            ) from None

    def get_properties(self) -> dict[str, Any]:
        """Return the device name, the runtimes, any OpenCV error and the meter's fields."""
        names = ["device", "source", "advice", "window_s", "settle_s"] if self._meter else []
        return {
            "device": get_machine_name(),
            "runtimes": [runtime.value for runtime in list_installed_runtimes()],
            "opencv_error": _find_opencv_error(),
            **{name: getattr(self._meter, name) for name in names},
        }

    def get_runtime_version(self, name: str) -> str:
        """Return the version of the runtime `name`, or raise `InputError` if it is missing."""
        return import_runtime(Runtime(name)).VERSION

    def _open_session(self, path: str) -> InferenceSession:
        if path not in self._session_cache:
            settings = self._provider, self._gpu_index, self._threads
            self._session_cache[path] = import_runtime(get_file_runtime(path)).open_session(
                path, *settings
            )
        return self._session_cache[path]

    def _create_detector(
        self, session: InferenceSession, third_party: dict[str, Any] | None = None
    ) -> Any:
        """Return the detector of `session`, with OpenCV's thread count set until `unload_all`."""
        import cv2

        from ...runtimes.detector import OnnxDetector
        from ...runtimes.third_party import ThirdPartyDetector

        self._on_unload.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(self._threads)
        return ThirdPartyDetector(session, **third_party) if third_party else OnnxDetector(session)

    def _add_workload(self, inferences: list[Callable[[], object]]) -> None:
        """Add a workload whose step calls each of `inferences`. Run one step to surface errors."""

        def run_step(count: int) -> None:
            for run_inference in inferences[:count]:
                run_inference()

        run_step(len(inferences))
        self._workloads.append((run_step, len(inferences)))

    def load_network(self, path: str, name: str) -> None:
        """Add a workload that runs the model file at `path`, which errors refer to as `name`."""
        from ...runtimes.session import create_sample_inputs

        with _wrap_load_errors(name):
            session = self._open_session(path)
            self._add_workload([partial(session.run, None, create_sample_inputs(session))])

    def load_frame(
        self,
        path: str,
        image_size: int,
        width: int,
        height: int,
        object_count: int,
        preprocessing_version: int,
    ) -> None:
        """Add a workload that resizes a decoded frame, runs the network and applies NMS.

        Args:
            path: The model file, whose suffix selects the runtime.
            image_size: The longer side of the resized frame, in pixels.
            width: The frame's width in pixels.
            height: The frame's height in pixels.
            object_count: The number of objects among the candidates that NMS receives.
            preprocessing_version: Selects the resizing, as in the model's metadata.
        """
        from .frame_workload import SyntheticOutputSession, create_frame

        if (size := (width, height)) not in self._frame_cache:
            self._frame_cache[size] = create_frame(*size)
        with _wrap_load_errors(path):
            network = self._open_session(path)
            session = SyntheticOutputSession(
                network, image_size, size, object_count, preprocessing_version
            )
            detector = self._create_detector(session)
            self._add_workload([partial(detector.detect, self._frame_cache[size])])

    def load_third_party(
        self, path: str, spec: dict[str, Any], frame_size: list[int] | None
    ) -> None:
        """Add a workload that runs another tool's ONNX file.

        Args:
            path: The file.
            spec: The keyword arguments of its `ThirdPartyDetector`.
            frame_size: The width and height of a frame to detect in. None runs the network alone.
        """
        from .frame_workload import create_frame

        with _wrap_load_errors(path):
            detector = self._create_detector(self._open_session(path), spec)
            frame = create_frame(*frame_size or (spec["width"], spec["height"]))
            run_network = partial(detector.session.run, None, detector.prepare_inputs(frame)[0])
            self._add_workload([partial(detector.detect, frame) if frame_size else run_network])

    def load_end_to_end(self, path: str, name: str, image_paths: list[str]) -> None:
        """Add a workload that runs the export at `path`, called `name`, from image file to boxes.

        Each step is one pass over `image_paths`, so that all windows do the same work.
        """
        if error := _find_opencv_error():
            raise InputError(error)
        with _wrap_load_errors(name):
            detector = self._create_detector(self._open_session(path))
            self._add_workload([partial(detector.detect_file, image) for image in image_paths])

    def load_cuda_graph(self, replay: Workload) -> None:
        """Add the asynchronous workload `replay`, in steps of about `REPLAY_BATCH_S`."""
        replay(1)
        start = time.perf_counter()
        replay(10)
        latency_s = (time.perf_counter() - start) / 10
        self._workloads.append((replay, math.ceil(REPLAY_BATCH_S / latency_s)))

    def unload_all(self) -> None:
        """Release all workloads, and restore OpenCV's thread count."""
        self._workloads.clear()
        self._session_cache.clear()
        self._frame_cache.clear()
        self._on_unload.close()

    def measure_workload(self, index: int, settle_s: float, window_s: float) -> dict[str, Any]:
        """Run workload `index` for `settle_s` seconds, then measure it for at least `window_s`.

        Returns:
            The fields of a `protocol.Window`.
        """
        workload, count = self._workloads[index]
        wall_s: list[float] = []
        cpu_s: list[float] = []

        def run_step() -> None:
            cpu_start, wall_start = self._cpu_clock(), time.perf_counter()
            workload(count)
            wall_s.append((time.perf_counter() - wall_start) / count)
            cpu_s.append((self._cpu_clock() - cpu_start) / count)

        repeat_step(lambda: workload(count), settle_s)
        had_background_load = self._watch_background_load()
        meter = self._meter
        watts = (meter.measure_power if meter else repeat_step)(run_step, window_s)
        preempted_s = sum(wall_s) - sum(cpu_s) - 2 * self._cpu_resolution_s / count
        was_preempted = self._is_cpu and preempted_s > MAX_PREEMPTED_FRACTION * sum(wall_s)
        window = {
            "watts": [watts] if watts else [],
            "mean_s": statistics.fmean(wall_s),
            "median_s": statistics.median(wall_s),
            "disturbed": had_background_load() or was_preempted,
        }
        if isinstance(meter, CpuTimeEstimator):
            window["estimated_j"], window["estimated_s"] = meter.estimate_step(cpu_s, wall_s)
        return window

    def measure_idle(self, settle_s: float, window_s: float) -> dict[str, Any]:
        """Like `measure_workload`, but with no workload running."""
        time.sleep(settle_s)
        had_background_load = self._watch_background_load()
        watts = self._meter.measure_idle_power(window_s) if self._meter else time.sleep(window_s)
        is_gpu_busy = self._meter is not None and self._meter.is_gpu_busy()
        is_disturbed = had_background_load() or is_gpu_busy
        return {"watts": [watts] if watts else [], "disturbed": is_disturbed}

    def _watch_background_load(self) -> Callable[[], bool]:
        """Return a predicate for whether other work has loaded the CPU since this call."""
        start, before, own_start = time.perf_counter(), read_system_cpu_seconds(), self._cpu_clock()

        def had_background_load() -> bool:
            after = read_system_cpu_seconds()
            if before is None or after is None or not self._is_cpu:
                return False
            background_s = after - before - (self._cpu_clock() - own_start)
            allowed_s = self._max_background_cores * (time.perf_counter() - start)
            return background_s > allowed_s + CPU_TIME_TOLERANCE_S

        return had_background_load

    def close(self) -> None:
        if self._meter:
            self._meter.close()
