"""Device selection, and the fastest precision and memory format on each device."""

import ctypes
import os
import platform
import sys
from contextlib import AbstractContextManager

import cv2
import torch
from torch import Tensor, nn

from ...blocks.errors import InputError
from ..energy import list_nvidia_gpus
from .gpu_support import CPU_FALLBACK_HINT, check_gpu_kernels, format_upgrade_advice

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def list_devices() -> list[str]:
    """Return the names of the devices that torch can use, such as "cpu" and "cuda:0"."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = ["cpu", *(f"cuda:{index}" for index in range(gpu_count))]
    return [*devices, "mps"] if torch.backends.mps.is_available() else devices


def select_device(name: str | None) -> str:
    """Resolve `name`, the value of `--device`, to an entry of `list_devices`.

    None selects the first CUDA GPU if there is one, and otherwise the CPU.

    Raises:
        InputError: If this torch build cannot use the device, or `name` is None and it cannot
            use an installed NVIDIA GPU.
    """
    if name is None:
        if not torch.cuda.is_available() and (gpus := list_nvidia_gpus()):
            raise InputError(
                f"This machine has a {gpus[0]}, but torch {torch.__version__} can't use it. "
                f"{format_upgrade_advice()}\n{CPU_FALLBACK_HINT}"
            )
        name = "cuda" if torch.cuda.is_available() else "cpu"
    available, device = list_devices(), "cuda:0" if name == "cuda" else name
    if device not in available:
        raise InputError(
            f"torch can't use --device {name}. It can use: {', '.join(available)}. "
            "`lpsearch doctor` says how to enable a GPU."
        )
    if device.startswith("cuda:"):
        check_gpu_kernels(device)
    return device


def get_gpu_memory_sizes(device: str | None) -> list[int]:
    """Return the memory in bytes of each CUDA GPU that `device` selects: all, for None or "cuda".

    Raises:
        InputError: If this torch build cannot use one of them.
    """
    devices = list_devices() if device in (None, "cuda") else [device]
    gpus = [select_device(name) for name in devices if name.startswith("cuda:")]
    return [torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus]


def configure_training_process(thread_count: int) -> None:
    """Give torch `thread_count` threads, and tune this process's allocator for training."""
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(1)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, for fewer TLB misses
    if platform.libc_ver()[0] == "glibc":
        # By default, free() returns large tensors to the kernel, so every step page-faults again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


class ComputeDevice:
    """A torch device with the precision and memory format that train fastest on it.

    Args:
        device: A name from `select_device`. A CUDA device becomes torch's current device.

    Attributes:
        bf16: Whether `autocast` uses bfloat16, which requires hardware support.
        channels_last: Whether modules and images use the channels-last memory format.
    """

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.is_cuda = self.device.type == "cuda"
        if self.is_cuda:
            torch.cuda.set_device(self.device)
            # Older GPUs use fp32, because some of them produce NaN in fp16.
            self.bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            self.channels_last = sys.platform != "win32"  # slower on Windows
        else:
            self.channels_last = self.device.type == "cpu"  # incorrect results on MPS
            self.bf16 = self.channels_last and torch.cpu._is_avx512_bf16_supported()

    @property
    def meter_address(self) -> str:
        """The address for `open_meter`. NVML and CUDA order GPUs differently, so it is a UUID."""
        if self.is_cuda and not torch.version.hip:
            return f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"
        return str(self.device)

    def move_module(self, module: nn.Module) -> None:
        """Move `module` to this device and its memory format, in place."""
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        module.to(self.device, memory_format=memory_format)  # pyright: ignore[reportCallIssue]

    def to_memory_format(self, images: Tensor) -> Tensor:
        """Return `images` (batch, height, width, 3) in this device's memory format."""
        if self.channels_last:
            return images
        return images.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context that enables bfloat16 mixed precision if `bf16` is set."""
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def synchronize(self) -> None:
        """Block until all work queued on this device has finished."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
