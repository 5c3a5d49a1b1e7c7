"""The backbone registry. A name that is not in `BACKBONES` is looked up in timm."""

from .base import Backbone, StagedBackbone
from .csp import CSP
from .plain import Deep, Plain
from .shuffle import OneStemShuffleNet, ShuffleNet
from .timm_models import TimmBackbone, check_timm_name

BACKBONES: dict[str, type[StagedBackbone]] = {
    "csp": CSP,
    "shuffle": ShuffleNet,
    "shuffle-one-stem": OneStemShuffleNet,
    "plain": Plain,
    "deep": Deep,
}

__all__ = ["BACKBONES", "Backbone", "StagedBackbone", "TimmBackbone", "check_timm_name"]
