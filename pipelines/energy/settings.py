"""The measurement target: the user's settings, and the setup that they resolve to."""

import re

import msgspec

from ...blocks.errors import InputError, build_unknown_name_error
from ..runtimes.registry import Runtime

AUTO_RUNTIME = "auto"
PROVIDERS = ("cpu", "cuda", "tensorrt")
SSH_ADDRESS = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?P<host>\w[\w.-]*|\[[\w:.%]+\])"
    r"(?::(?P<port>\d+))?(?P<python>/.*)?"
)


class TargetSettings(msgspec.Struct, frozen=True):
    """Where and how to measure. Each field is the command-line flag of the same name.

    Attributes:
        target: "cpu", "cuda", "cuda:N" or "ssh://user@host[:port][/path/to/python]".
        provider: The ONNX Runtime execution provider: "cpu", "cuda" or "tensorrt". None selects
            a CUDA graph on a local GPU, and otherwise "cpu".
        threads: The number of inference threads.
        power_log: A CSV file to which another program logs the target's power.
        power_column: The column of `power_log`, if it has several.
        runtime: A `Runtime`, or "auto" for each that the target has. None selects ONNX Runtime.

    Raises:
        InputError: A value is invalid or conflicts with another.
    """

    target: str = "cpu"
    provider: str | None = None
    threads: int = 1
    power_log: str | None = None
    power_column: str | None = None
    runtime: str | None = None

    def __post_init__(self) -> None:
        if re.match(r"ssh://[^/@]*:.*@", self.target):
            raise InputError("--target takes no password. Set up a key with ssh-copy-id.")
        if self.is_local and not re.fullmatch(r"cpu|cuda(:\d+)?", self.target):
            forms = "cpu", "cuda", "cuda:N", "ssh://user@host"
            raise build_unknown_name_error("--target", self.target, forms)
        if self.provider not in (None, *PROVIDERS):
            raise build_unknown_name_error("--provider", str(self.provider), PROVIDERS)
        if self.is_local and self.provider and (self.provider == "cpu") != (self.target == "cpu"):
            expected = "cpu" if self.provider == "cpu" else "cuda"
            raise InputError(f"--provider {self.provider} needs --target {expected}, or ssh://.")
        if self.runtime not in (None, AUTO_RUNTIME, *Runtime):
            raise build_unknown_name_error("--runtime", str(self.runtime), [*Runtime, AUTO_RUNTIME])
        if self.runtime not in (None, AUTO_RUNTIME, Runtime.ONNX_RUNTIME) and self.device != "cpu":
            raise InputError(f"--runtime {self.runtime} runs on a CPU. A GPU takes --provider.")
        if self.threads < 1:
            raise InputError(f"--threads must be 1 or more, not {self.threads}.")
        if self.power_column and not self.power_log:
            raise InputError(f"--power-column {self.power_column!r} needs --power-log.")

    @property
    def is_local(self) -> bool:
        """Whether the target is this machine."""
        return not SSH_ADDRESS.fullmatch(self.target)

    @property
    def name(self) -> str:
        """The canonical spelling of `target`, as in `TargetInfo.name`."""
        return "cuda" if self.target == "cuda:0" else self.target.rstrip("/")

    @property
    def device(self) -> str:
        """The device that runs the model on the target: "cpu" or "cuda:N"."""
        if self.is_local:
            return "cuda:0" if self.target == "cuda" else self.target
        return "cpu" if self.provider in (None, "cpu") else "cuda:0"

    def get_training_power_log(self, device: str) -> tuple[str | None, str | None]:
        """Return the log and column for `open_meter`, or Nones if `device` is not the target."""
        trains_on_target = self.is_local and self.device in (device, f"{device}:0")
        return (self.power_log, self.power_column) if trains_on_target else (None, None)


class TargetInfo(msgspec.Struct, frozen=True):
    """A measurement setup. Readings are comparable only if their setups are equal.

    The fields are stored, and a study resumes only if all of them match.

    Attributes:
        name: The canonical `--target`.
        device: The hardware's name, followed by the column if a power log is used.
        provider: The execution provider, or `CUDA_GRAPH`.
        threads: The number of inference threads.
        energy_source: The meter's name, such as "rapl" or "estimate".
        runtime: What runs lpsearch's models. None, which is never stored, stands for all of them.
        revision: Distinguishes readings from those of an earlier method with the same names.
    """

    name: str
    device: str
    provider: str
    threads: int
    energy_source: str
    runtime: Runtime | None = Runtime.ONNX_RUNTIME
    revision: int = 0

    def is_same_device(self, other: TargetInfo) -> bool:
        """Return whether `other` differs at most in its runtime."""
        return msgspec.structs.replace(other, runtime=self.runtime) == self
