"""What another tool's model needs beyond its file. This module does not import NumPy."""

from msgspec import Struct

HUB_PREFIX = "hf:"  # of a MODEL argument that names a Hugging Face detector


class ModelOptions(Struct, frozen=True, kw_only=True):
    """Each field is the command-line flag of the same name.

    Attributes:
        layout: The conventions of an ONNX file, if its shapes are ambiguous. See `LAYOUTS`.
        class_names: The names of its classes in order, or "coco". The default is the file's own.
        class_map: Renames classes, from the model's name to the dataset's.
        input_size: The input's longer side in pixels, for a model that accepts any.
    """

    layout: str | None = None
    class_names: tuple[str, ...] | str | None = None
    class_map: dict[str, str] = {}
    input_size: int | None = None


DEFAULT_OPTIONS = ModelOptions()


class ThirdPartySpec(Struct, frozen=True):
    """The keyword arguments of `ThirdPartyDetector`."""

    layout: str
    classes: tuple[str, ...]
    output_names: tuple[str, ...]
    width: int
    height: int
