"""Reports the devices on which this machine can train and measure, and how to fix problems."""

from collections.abc import Iterable
from contextlib import ExitStack

import msgspec
import torch

from ...blocks.errors import InputError
from ..energy import TargetInfo, TargetSettings, list_nvidia_gpus, open_meter, open_target
from ..models.device import list_devices, select_device
from ..models.gpu_support import format_upgrade_advice
from ..runtimes import onnx_runtime
from .self_test import SelfTestResult, run_self_test


class DeviceCheck(msgspec.Struct, frozen=True):
    """The state of a training device.

    Attributes:
        name: The value for `--device`.
        device: The hardware's name, or "" if it is unknown.
        energy_source: The meter's name, or None if the device or its meter does not work.
        advice: How to fix the device or enable a more accurate meter, if needed.
    """

    name: str
    device: str
    energy_source: str | None
    advice: str


class DoctorReport(msgspec.Struct, frozen=True):
    """The result of `doctor`.

    Attributes:
        torch: The torch version.
        onnxruntime: The ONNX Runtime version.
        providers: The available values of `--provider`.
        training: The state of each training device.
        target: The measurement setup, or None if the target does not work.
        target_advice: The target's error, or how to enable a more accurate meter.
        self_test: The result of `run_self_test`.
    """

    torch: str
    onnxruntime: str
    providers: list[str]
    training: list[DeviceCheck]
    target: TargetInfo | None
    target_advice: str
    self_test: SelfTestResult


def _check_device(name: str, settings: TargetSettings) -> DeviceCheck:
    try:
        with open_meter(select_device(name), *settings.get_training_power_log(name)) as meter:
            return DeviceCheck(name, meter.device, meter.source, meter.advice)
    except InputError as error:
        return DeviceCheck(name, "", None, str(error))


def doctor(
    target: TargetSettings | None = None, device: str | None = None, extra_steps: Iterable[str] = ()
) -> DoctorReport:
    """Check each training device and the target, and run the self-test.

    Args:
        target: Where to measure. Default: this machine's CPU.
        device: Where the self-test trains, as in `--device`. Default: a GPU if there is one.
        extra_steps: Further steps for `run_self_test`.
    """
    settings = target or TargetSettings()
    training = [_check_device(name, settings) for name in list_devices()]
    if not torch.cuda.is_available() and (gpus := list_nvidia_gpus()):
        advice = f"This torch build cannot use it. {format_upgrade_advice()}"
        training += [DeviceCheck(f"cuda:{i}", name, None, advice) for i, name in enumerate(gpus)]
    with ExitStack() as stack:
        try:
            opened_target = stack.enter_context(open_target(settings))
            info, advice = opened_target.info, opened_target.advice
        except InputError as error:
            opened_target, info, advice = None, None, str(error)
        self_test = run_self_test(device, opened_target, extra_steps)
    versions = str(torch.__version__), onnx_runtime.VERSION
    return DoctorReport(*versions, onnx_runtime.list_providers(), training, info, advice, self_test)
