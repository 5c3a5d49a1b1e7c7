"""Compatibility of the installed torch build with a GPU, and advice on which build to install."""

import re

import torch

from ...blocks.errors import InputError
from ..energy import get_compute_capabilities, get_cuda_driver_version
from ..utils.system import format_pip_command

type ComputeCapability = tuple[int, int]

# The CUDA 12.6 builds run from Maxwell to before Blackwell, and the CUDA 13 builds from Turing on.
MAXWELL, TURING, BLACKWELL = (5, 0), (7, 5), (10, 0)
CUDA_13 = 13000  # in NVML's version encoding
CPU_FALLBACK_HINT = "To train without that GPU, pass --device cpu."
_ARCHITECTURE = re.compile(r"(?P<kind>sm|compute)_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[af]?)")


def check_gpu_kernels(device: str) -> None:
    """Raise `InputError` if this torch build has no kernels for `device`, such as "cuda:0".

    `torch.cuda.is_available()` is true for such a GPU, and the first kernel launch then fails.
    """
    if torch.version.hip:  # AMD's architectures have no compute capability
        return
    properties, architectures = torch.cuda.get_device_properties(device), torch.cuda.get_arch_list()
    capability = properties.major, properties.minor
    if any(is_compatible(architecture, capability) for architecture in architectures):
        return
    raise InputError(
        f"torch {torch.__version__} has no kernels for {device} ({properties.name}, "
        f"sm_{properties.major}{properties.minor}). It was built for {', '.join(architectures)}. "
        f"{format_upgrade_advice(capability)}\n{CPU_FALLBACK_HINT}"
    )


def is_compatible(architecture: str, capability: ComputeCapability) -> bool:
    """Return whether code compiled for `architecture` runs on a GPU of `capability`.

    `architecture` is an entry of `torch.cuda.get_arch_list()`. A binary (`sm_80`) runs on later
    minor versions, and PTX (`compute_80`) on all later versions. The suffix `a` restricts either
    to that exact version, and `f` to its major version.
    """
    if not (match := _ARCHITECTURE.fullmatch(architecture)):
        return False
    compiled = int(match["major"]), int(match["minor"])
    if match["suffix"] == "a":
        return capability == compiled
    is_portable = match["kind"] == "compute" and not match["suffix"]
    return capability >= compiled and (is_portable or capability[0] == compiled[0])


def format_upgrade_advice(capability: ComputeCapability | None = None) -> str:
    """Describe how to install a torch build for a GPU, with any command on its own last line.

    Args:
        capability: The GPU's compute capability. Default: the lowest that NVML reports.
    """
    capability = capability or min(get_compute_capabilities(), default=TURING)
    if capability < MAXWELL:
        return "No supported torch build runs on that GPU."
    has_cuda_12_driver = (get_cuda_driver_version() or CUDA_13) < CUDA_13
    needs_cuda_12 = capability < TURING or (has_cuda_12_driver and capability < BLACKWELL)
    index_url = f"https://download.pytorch.org/whl/{'cu126' if needs_cuda_12 else 'cu132'}"
    options = "--force-reinstall", "--index-url", index_url
    command = format_pip_command("torch", "torchvision", options=options)
    if has_cuda_12_driver and not needs_cuda_12:
        return f"Update the NVIDIA driver to one that supports CUDA 13, and run\n  {command}"
    return f"Run\n  {command}"
