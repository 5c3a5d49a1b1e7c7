"""Validation and normalization of hyperparameter overrides."""

import msgspec
from msgspec.structs import replace

from .attention import ATTENTION
from .backbones import BACKBONES, check_timm_name
from .config import Architecture, Candidate, Choice, Choices, Recipe
from .errors import PLUGIN_HINT, InputError, get_registered
from .heads import HEADS
from .losses import LOSSES
from .necks import NECKS

_REGISTRIES = {"attention": ATTENTION, "neck": NECKS, "head": HEADS, "loss": LOSSES}
_STRUCT_BY_KEY = {key: cls for cls in (Architecture, Recipe) for key in cls.__struct_fields__}


def apply_overrides(base: Candidate, choices: Choices) -> Candidate:
    """Return a copy of `base` with some hyperparameters replaced.

    The result is normalized, so that candidates which define the same training compare equal.

    Args:
        base: The candidate that supplies all other values.
        choices: New values by their key in `Candidate.config`. They may be command-line strings.

    Raises:
        InputError: If a key is unknown or a value is invalid.
    """
    config = {key: parse_choice(key, value) for key, value in (base.config | dict(choices)).items()}
    architecture, recipe = (
        {key: config[key] for key in cls.__struct_fields__} for cls in (Architecture, Recipe)
    )
    candidate = msgspec.convert({"architecture": architecture, "recipe": recipe}, Candidate)
    return replace(candidate, architecture=_normalize_architecture(candidate.architecture))


def parse_choice(key: str, value: Choice) -> Choice:
    """Convert `value` to the type of the hyperparameter `key`.

    Raises:
        InputError: If `key` is unknown, or `value` is out of range or names no registered block.
    """
    struct_type = get_registered("choice", key, _STRUCT_BY_KEY)
    try:
        parsed = getattr(msgspec.convert({key: value}, struct_type, strict=False), key)
    except msgspec.ValidationError as error:
        reason = str(error).partition(" - at ")[0]
        raise InputError(f"{key} can't be {value!r}. {reason}.") from error
    if key in _REGISTRIES:
        get_registered(key, parsed, _REGISTRIES[key], PLUGIN_HINT)
    elif key == "backbone" and parsed not in BACKBONES:
        check_timm_name(parsed, BACKBONES)
    return parsed


def _normalize_architecture(architecture: Architecture) -> Architecture:
    """Reset the fields that the backbone ignores, and resolve the default `finest_stride`."""
    if architecture.backbone in BACKBONES:
        architecture = replace(architecture, pretrained=False, depth=1.0)
        max_stride = BACKBONES[architecture.backbone].strides[-1]
    else:
        architecture, max_stride = replace(architecture, width=1.0), 32
    return replace(architecture, finest_stride=architecture.finest_stride or max_stride // 4)
