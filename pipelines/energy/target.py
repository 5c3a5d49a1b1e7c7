"""Measures models on the deployment device, which is this machine or an ssh host."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from ...blocks.errors import InputError
from ..data.config import DEFAULT_PREPROCESSING, Preprocessing
from ..data.frame_spec import FrameSpec
from ..runtimes.registry import Runtime
from .device.benchmark_runner import CUDA_GRAPH, BenchmarkRunner, Workload
from .device.meters.discovery import is_estimate_forced
from .power_log import SAMPLES_PER_WINDOW, PowerLog
from .protocol import Reading, measure_windows, plan_schedule, summarize_windows
from .settings import AUTO_RUNTIME, TargetInfo, TargetSettings
from .ssh_client import ConnectionLostError, RemoteBenchmarkRunner

# Supported since ONNX Runtime 1.12, because devices often have an old release.
OPSET = 17
IR_VERSION = 8

MAX_END_TO_END_IMAGES = 16
RETRY_DELAYS_S = (0, 2, 5, 15, 30, 60, 60)  # long enough for a device to reboot
PROVIDER_HINT = "pass --provider cuda or --provider tensorrt, which need onnxruntime-gpu."

_logger = logging.getLogger(__name__)

type Runner = BenchmarkRunner | RemoteBenchmarkRunner


class Model(msgspec.Struct, frozen=True):
    """A model to measure.

    Attributes:
        path: The model file, whose suffix selects the runtime.
        build_cuda_graph: Builds the same network as a CUDA graph, for a local GPU without
            `--provider`.
        frame: If set, the reading covers resizing this frame, the network and NMS.
        image_size: The longer side of the resized `frame`, in pixels.
        preprocessing: Selects the resizing of `frame`.
        third_party: The keyword arguments of a `ThirdPartyDetector`, for another tool's file.
    """

    path: Path
    build_cuda_graph: Callable[[], Workload] | None = None
    frame: FrameSpec | None = None
    image_size: int = 0
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING
    third_party: dict[str, Any] | None = None


class UnsupportedModelError(InputError):
    """The target's runtime cannot run the file `path`. It may still run other models."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path


class Target:
    """Measures the latency and energy of models. Create one with `open_target`.

    Attributes:
        info: The measurement setup.
        is_local: Whether the target is this machine.
        runtimes: The runtime of the settings, or for "auto" all that the target has.
        advice: How to enable a more accurate meter, or "".
    """

    def __init__(self, settings: TargetSettings) -> None:
        self._settings, self.is_local = settings, settings.is_local
        self._provider = settings.provider or ("cpu" if settings.device == "cpu" else CUDA_GRAPH)
        self._log = None
        if settings.power_log:
            device = settings.device if self.is_local else None
            self._log = PowerLog(Path(settings.power_log), settings.power_column, device)
        self._runner, self._properties = self._open_runner()
        if log := self._log:
            device, source = f"{self._properties['device']}, {log.column}", log.source
        else:
            device, source = self._properties["device"], self._properties["source"]
        self.runtimes = (
            [Runtime(settings.runtime or Runtime.ONNX_RUNTIME)]
            if settings.runtime != AUTO_RUNTIME
            else self._list_runtimes()
        )
        # Format version 1 ran TensorRT in fp32, and took the PMIC's outputs for the board's power.
        revision = int(self._provider == "tensorrt" or source == "pi-pmic")
        setup = settings.name, device, self._provider, settings.threads, source
        self.info = TargetInfo(*setup, self.runtimes[0], revision)
        self.advice: str = self._properties.get("advice", "")

    @property
    def runtime(self) -> Runtime:
        """The runtime that `info` names. It can be set to any of `runtimes`."""
        return self.info.runtime or Runtime.ONNX_RUNTIME

    @runtime.setter
    def runtime(self, runtime: Runtime) -> None:
        self.info = msgspec.structs.replace(self.info, runtime=runtime)

    def _list_runtimes(self) -> list[Runtime]:
        installed = self._properties["runtimes"] if self._provider == "cpu" else []
        return [*map(Runtime, installed)] or [Runtime.ONNX_RUNTIME]

    @property
    def frame_warning(self) -> str | None:
        """The message to show if this target cannot measure a `Model.frame`; otherwise None."""
        reason = self._properties["opencv_error"]
        if self._provider == CUDA_GRAPH:
            reason = f"a CUDA graph has no resizing or NMS; {PROVIDER_HINT}"
        return reason and f"Costs and limits on {self.info.name} cover the network alone: {reason}"

    def measure(self, models: Sequence[Model], precise: bool = False) -> list[Reading]:
        """Return a reading of each model at batch size 1, measured in interleaved windows.

        Args:
            models: The models to measure.
            precise: Whether to take a precise measurement instead of a quick one.

        Raises:
            UnsupportedModelError: The runtime cannot run one of `models`.
            InputError: The meter or the connection failed, or the provider cannot run this kind
                of model.
        """
        if any(model.frame for model in models) and self.frame_warning:
            raise InputError(self.frame_warning)

        def load_models(runner: Runner) -> None:
            for model in models:
                if self._provider != CUDA_GRAPH:
                    _load_model(runner, model)
                elif model.build_cuda_graph and isinstance(runner, BenchmarkRunner):
                    runner.load_cuda_graph(model.build_cuda_graph())
                else:
                    raise InputError(f"To measure {model.path} on a GPU, {PROVIDER_HINT}")

        return self._measure_with_retries(load_models, [model.path for model in models], precise)

    def measure_end_to_end(self, exports: Sequence[Path], images: Sequence[Path]) -> list[Reading]:
        """Return a precise reading of each export, including decoding, resizing and NMS.

        Args:
            exports: Model files that lpsearch exported.
            images: Image files, of which up to `MAX_END_TO_END_IMAGES` evenly spaced ones are used.

        Raises:
            InputError: `images` is empty, or the target cannot run the exported detector.
        """
        if self._provider == CUDA_GRAPH:
            raise InputError(f"To measure end to end on a GPU, {PROVIDER_HINT}")
        if not images:
            raise InputError("An end-to-end measurement needs an image, but `images` is empty.")
        sample = [str(path) for path in images[:: math.ceil(len(images) / MAX_END_TO_END_IMAGES)]]

        def load_models(runner: Runner) -> None:
            for path in exports:
                runner.load_end_to_end(str(path), str(path), sample)

        return self._measure_with_retries(load_models, exports, precise=True)

    def close(self) -> None:
        self._runner.close()

    def _open_runner(self) -> tuple[Runner, dict[str, Any]]:
        settings = self._settings
        meter_mode = "none" if self._log else "estimate" if is_estimate_forced() else "auto"
        arguments = settings.device, self._provider, settings.threads, meter_mode
        if self.is_local:
            runner = BenchmarkRunner(*arguments)
        else:
            runner = RemoteBenchmarkRunner(settings.name, *arguments)
        return runner, runner.get_properties()

    def _check_runtimes(self) -> None:
        if self._provider == CUDA_GRAPH:
            return
        versions = {name: self._runner.get_runtime_version(name) for name in self.runtimes}
        if Runtime.ONNX_RUNTIME not in versions:
            return
        import onnx.parser

        probe = onnx.parser.parse_model(f"""
            <ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]>
            probe (float[1,1,4,4] x) => (float[1,1,4,4] y) <float[1,1,1,1] w = {{2}}> {{
                y = Conv(x, w)
            }}""")
        name = (
            f"a test model of opset {OPSET}, which needs ONNX Runtime 1.12 or newer "
            f"(the target has {versions[Runtime.ONNX_RUNTIME]})"
        )
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(probe, path := str(Path(directory, "probe.onnx")))
            self._runner.load_network(path, name)
            self._runner.unload_all()

    def _measure_with_retries(
        self, load_models: Callable[[Runner], None], paths: Sequence[Path], precise: bool
    ) -> list[Reading]:
        retry_count = 0
        while True:
            try:
                if retry_count:
                    self._reconnect_runner()
                return self._measure_once(load_models, paths, precise) if paths else []
            except ConnectionLostError:
                if retry_count == len(RETRY_DELAYS_S):
                    raise
                time.sleep(RETRY_DELAYS_S[retry_count])
                retry_count += 1

    def _reconnect_runner(self) -> None:
        runner, properties = self._open_runner()
        if properties != self._properties:  # for example, a reboot reset the meter's permissions
            runner.close()
            raise InputError(
                f"The setup of {self.info.name} changed after reconnecting: device "
                f"{properties['device']}, runtimes {', '.join(properties['runtimes'])}, "
                f"energy source {properties.get('source', 'power-log')}. "
                f"{properties.get('advice', '')}".strip()
            )
        self._runner.close()
        self._runner = runner

    def _measure_once(
        self, load_models: Callable[[Runner], None], paths: Sequence[Path], precise: bool
    ) -> list[Reading]:
        log, is_gpu = self._log, self._settings.device != "cpu"
        if log:
            timing = log.window_s, log.settle_s, SAMPLES_PER_WINDOW
        else:
            timing = self._properties["window_s"], self._properties["settle_s"], 1
        schedule = plan_schedule(*timing, is_gpu, precise, len(paths) / len(set(paths)))
        start = time.monotonic()
        try:
            load_models(self._runner)
            idle, windows_by_model = measure_windows(self._runner, len(paths), schedule)
        finally:
            with suppress(ConnectionLostError):
                self._runner.unload_all()
        if log:
            windows = list(chain([idle], *windows_by_model))
            spans = [(window.ended_at - schedule.window_s, window.ended_at) for window in windows]
            for window, watts in zip(windows, log.read_power_samples(spans), strict=True):
                window.watts = watts
        _logger.debug("Measured %d workloads in %.2f s", len(paths), time.monotonic() - start)
        is_estimate = self.info.energy_source == "estimate"
        return [summarize_windows(windows, idle, is_estimate) for windows in windows_by_model]


def _load_model(runner: Runner, model: Model) -> None:
    path = str(model.path)
    try:
        if model.third_party:
            size = model.frame and [model.frame.width, model.frame.height]
            runner.load_third_party(path, model.third_party, size)
        elif frame := model.frame:
            frame_parameters = frame.width, frame.height, frame.object_count
            runner.load_frame(
                path, model.image_size, *frame_parameters, model.preprocessing.version
            )
        else:
            runner.load_network(path, path)
    except ConnectionLostError:
        raise
    except InputError as error:
        raise UnsupportedModelError(str(error), model.path) from error


@contextmanager
def open_target(settings: TargetSettings) -> Iterator[Target]:
    """Connect to the target of `settings`, and check its runtime and meter.

    Raises:
        InputError: The target is unreachable, its provider cannot run `OPSET`, or its meter fails.
    """
    with closing(Target(settings)) as target:
        target._check_runtimes()
        yield target
