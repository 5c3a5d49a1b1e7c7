"""Human-readable descriptions of meters, targets and candidates."""

from ...pipelines.energy import TargetInfo
from ...pipelines.runtimes.registry import Runtime
from ...pipelines.utils.formatting import pluralize
from ..config.constraints import Limits
from .results import Result

_BLOCK_LABELS = {
    "attention": {"none": "", "se": "SE attention", "cbam": "CBAM attention"},
    "neck": {"c3": "C3 neck", "dw": "depthwise neck"},
    "head": {"anchor": "anchor-based", "free": "anchor-free"},
    "loss": {"ciou": "CIoU", "wiou": "Wise-IoU"},
}


def describe_meter(source: str | None) -> str:
    """Return the phrase that completes "Energy is ..." for the meter `source`."""
    if source == "estimate":
        return "an estimate from CPU time, not a measurement"
    if source == "pi-pmic":
        return "measured by pi-pmic, and scaled to the whole board by a published fit"
    return f"measured by {source}"


def get_energy_label(source: str | None) -> str:
    """Return the axis or column label for energy from the meter `source`."""
    return "Estimated energy" if source == "estimate" else "Energy"


def describe_ratio(ratio: float) -> str:
    """Return `ratio` as a phrase that precedes "the energy of": `25% of` or `2.5 times`."""
    if ratio >= 2:
        return f"{ratio:.1f} times"
    return f"{ratio:.0%} of" if ratio >= 0.1 else f"{ratio:.1%} of"


def describe_target(info: TargetInfo) -> str:
    """Return the name and device of the target `info`, with the thread count for a CPU."""
    threads = f", {pluralize(info.threads, 'thread')}" if info.provider == "cpu" else ""
    runtime = "" if info.runtime == Runtime.ONNX_RUNTIME else f", {info.runtime or 'every runtime'}"
    precision = ", TensorRT FP16" if info.provider == "tensorrt" and info.revision else ""
    return f"{info.name} ({info.device}{threads}{runtime}{precision})"


def describe_frame(frame_size: str) -> str:
    """Return the sentence that defines the frame costs at `frame_size` (WIDTHxHEIGHT)."""
    return f"Frame costs cover resizing a decoded {frame_size} frame, the network and NMS."


def describe_scope(result: Result) -> str:
    """Return what `effective_mj` and `effective_ms` of `result` cover, to follow their values."""
    return f"per {result.frame_size} frame" if result.frame_size else "for the network alone"


def describe_closest(limits: Limits, closest: Result) -> str:
    """Return the message for `limits` that no model meets. `closest` violates them least."""
    name = f"{closest.model} ({describe_candidate(closest)})".lstrip()
    scope = f" {describe_scope(closest)}" if limits.needs_measurement else ""
    size_flags = "--image-size or --frame-size" if closest.frame_size else "--image-size"
    disturbance = " Other load disturbed that measurement." if closest.disturbed else ""
    return (
        f"No candidate is within {limits}. The closest {name} has "
        f"{limits.format_costs(closest)}{scope}, and its energy is "
        f"{describe_meter(closest.energy_source)}.{disturbance} Raise the limit, clear it with "
        f"the value `none`, or try a smaller {size_flags}."
    )


def describe_candidate(result: Result) -> str:
    """Return a one-line summary of `result.config`, or an empty string if that is None.

    For example: `deep backbone x0.25, light neck (16 ch), anchor-free, stride 16, CIoU, 96 px`.
    """
    if not (config := result.config):
        return ""
    # A block without a label, such as a plugin's, is shown by name and kind: `gate attention`.
    backbone, attention, neck, head, loss = (
        _BLOCK_LABELS.get(key, {}).get(str(config[key]), f"{config[key]} {key}")
        for key in ("backbone", "attention", "neck", "head", "loss")
    )
    parts = (
        backbone if config["width"] == 1 else f"{backbone} x{config['width']:g}",
        "" if config["depth"] == 1 else f"depth x{config['depth']:g}",
        "pretrained" if config["pretrained"] else "",
        "SPPF" if config["sppf"] else "",
        attention,
        f"{neck} ({config['neck_width']} ch)",
        head,
        f"stride {config['finest_stride']}" if config["finest_stride"] else "",
        loss,
        f"{result.input_size or config['image_size']} px",
    )
    return ", ".join(filter(None, parts))
