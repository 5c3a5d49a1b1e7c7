"""The stored records of profiling, which can be imported without torch."""

from msgspec import Struct, field, structs
from msgspec.structs import replace

from ...blocks.config import Architecture
from ..data.input_shape import Aspect
from ..energy import Reading, TargetInfo


class GraphSpec(Struct, frozen=True):
    """Everything that determines the cost of an inference."""

    architecture: Architecture
    num_classes: int = field(name="classes")
    aspect: Aspect
    is_resized: bool = False  # a size variant, whose input has less padding

    def __post_init__(self) -> None:
        # The weights do not affect the cost.
        structs.force_setattr(self, "architecture", replace(self.architecture, pretrained=False))

    def resize(self, input_size: int | None) -> GraphSpec:
        """Return the graph of the variant at `input_size`, or this one if that is None."""
        if input_size is None:
            return self
        architecture = replace(self.architecture, image_size=input_size)
        return replace(self, architecture=architecture, is_resized=True)


class Measurement(Struct, frozen=True):
    """The complexity of a model, and its `reading` on `target`."""

    params: int | None  # None for a file that lpsearch did not build
    gflops: float | None
    target: TargetInfo
    reading: Reading
    is_precise: bool = field(name="thorough")
