"""A variant: one way to deploy trained weights. This module does not import torch."""

import re

from msgspec import Struct
from msgspec.structs import replace

from ...blocks.errors import InputError
from ..runtimes.registry import RUNTIMES, Runtime
from .precision import Precision

MIN_INPUT_SIZE, MAX_INPUT_SIZE = 32, 8192
_SUFFIX_PATTERN = re.compile(
    rf"(?::(?P<size>\d{{1,9}})px)?(?::(?P<precision>{'|'.join(Precision)}))?"
    rf"(?::(?P<runtime>{'|'.join(Runtime)}))?"
)


class DeploymentConfig(Struct, frozen=True):
    """The input size and precision at which a model runs, and what runs it.

    Attributes:
        input_size: The input's longer side in pixels, or None for the size it was trained at.
        precision: The numeric type of its weights and activations.
        runtime: The library that runs it.
    """

    input_size: int | None = None
    precision: Precision = Precision.FP32
    runtime: Runtime = Runtime.ONNX_RUNTIME

    @property
    def suffix(self) -> str:
        """What follows the model's name in a MODEL argument, such as `:160px:int8:ncnn`."""
        size = f":{self.input_size}px" if self.input_size else ""
        precision = "" if self.precision == Precision.FP32 else f":{self.precision}"
        return size + precision + ("" if self.is_onnx else f":{self.runtime}")

    @property
    def is_onnx(self) -> bool:
        return self.runtime == Runtime.ONNX_RUNTIME

    @property
    def file_name(self) -> str:
        """Its path in the trained directory: `model.160px.onnx`, or `model.ncnn/model.param`."""
        stem = f"model{self.suffix.replace(':', '.')}"
        return f"{stem}.onnx" if self.is_onnx else f"{stem}/{RUNTIMES[self.runtime].model_file}"

    @property
    def slug(self) -> str:
        """Its part of the name of a record or a directory, such as `160px-int8` or `fp32`."""
        size = f"{self.input_size}px" if self.input_size else None
        return "-".join(
            filter(None, [size, self.precision, None if self.is_onnx else self.runtime])
        )

    def normalize(self, trained_size: int) -> DeploymentConfig:
        """Return the equivalent config whose `input_size` is None if it equals `trained_size`."""
        return replace(self, input_size=None) if self.input_size == trained_size else self


AS_TRAINED = DeploymentConfig()


def parse_suffix(suffix: str) -> DeploymentConfig:
    """Return the config whose `DeploymentConfig.suffix` is `suffix`, which may name the defaults.

    Raises:
        InputError: `suffix` has another form, or its size is out of range.
    """
    match = _SUFFIX_PATTERN.fullmatch(suffix)
    if not match:
        raise InputError(
            f"MODEL has the unknown suffix {suffix}. Use any of a size, a precision and a "
            f"runtime, in that order: :160px, :{' or :'.join(Precision)}, :160px:int8:ncnn."
        )
    size = int(match["size"]) if match["size"] else None
    if size is not None and not MIN_INPUT_SIZE <= size <= MAX_INPUT_SIZE:
        raise InputError(f"The size in {suffix} must be {MIN_INPUT_SIZE} to {MAX_INPUT_SIZE} px.")
    precision, runtime = (
        match["precision"] or Precision.FP32,
        match["runtime"] or Runtime.ONNX_RUNTIME,
    )
    return DeploymentConfig(size, Precision(precision), Runtime(runtime))
