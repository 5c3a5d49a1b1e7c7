"""Stored settings that identify a dataset and its conversion to 8-bit RGB."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

if TYPE_CHECKING:
    from .dataset import Dataset
    from .membership import SplitMembership


type ValueRange = tuple[float, float]


class Preprocessing(Struct, frozen=True):
    """The decoding and resizing that a model was trained with. It is stored with the model.

    Attributes:
        version: 1 keeps the top byte of 16-bit pixels, drops alpha and downscales by area
            interpolation. 2 scales by the ranges below, composites alpha, decodes a JPEG at the
            smallest sufficient size and downscales with `resize_by_halving`.
        integer_range: The values that map to 0 and 256 in integer images deeper than 8 bits.
            None scales each image by its own range.
        float_range: The same for floating-point images.
    """

    version: int = 2
    integer_range: ValueRange | None = None
    float_range: ValueRange | None = None


DEFAULT_PREPROCESSING = Preprocessing()
FORMAT_1_PREPROCESSING = Preprocessing(version=1)


class DataChoice(Struct, frozen=True):
    """The values of `--data`, `--images` and `--classes`.

    Attributes:
        path: A dataset's path or public name. Several datasets are merged by class name.
        images: The directory of the images, if it is separate from the labels.
        classes: The classes to keep, in order. None keeps all.
        model_labels: A teacher's label directory, whose images join the training split. It is
            also `path` if the user has no labels.
    """

    path: str | tuple[str, ...]
    images: str | None = None
    classes: tuple[str, ...] | None = None
    model_labels: str | None = None

    @property
    def is_model_labeled(self) -> bool:
        """Whether even the validation labels are a teacher's, so that scores are agreement."""
        return self.paths == (self.model_labels,)

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.path) if isinstance(self.path, tuple | list) else (self.path,)

    def load(
        self,
        for_training: bool = True,
        format_version: int = 2,
        membership: SplitMembership | None = None,
    ) -> Dataset:
        """Read the dataset. The arguments are those of `load_dataset`."""
        from .loader import load_dataset

        return load_dataset(
            self.paths,
            images=Path(self.images) if self.images else None,
            classes=self.classes,
            for_training=for_training,
            format_version=format_version,
            membership=membership,
            model_labels=Path(self.model_labels) if self.model_labels else None,
        )

    def reload(self, preprocessing: Preprocessing, membership: SplitMembership | None) -> Dataset:
        """Read the dataset with the stored `preprocessing` and split of a study or a model."""
        from .inherited_images import INHERITED, exclude_inherited_images

        dataset = self.load(format_version=preprocessing.version, membership=membership)
        if membership and INHERITED in membership.digests:
            dataset = exclude_inherited_images(dataset, membership)
        return dataclasses.replace(dataset, preprocessing=preprocessing)

    def relocate_model_labels(self, directory: Path) -> DataChoice:
        """Return a copy whose `model_labels` moved with a model's or study's `directory`."""
        if not self.model_labels:
            return self
        # A trial's directory is two levels below its study's.
        roots = (directory := directory.resolve()), *directory.parents[1:2]
        paths = (root / Path(self.model_labels).name for root in roots)
        labels = str(next(filter(Path.is_dir, paths), self.model_labels))
        return replace(
            self, path=labels if self.is_model_labeled else self.path, model_labels=labels
        )

    def make_absolute(self) -> DataChoice:
        """Return a copy with absolute paths. The name of a public dataset is unchanged."""

        def resolve_name(name: str) -> str:
            path = Path(name).expanduser()
            return str(path.absolute()) if path.exists() else name

        first, *others = map(resolve_name, self.paths)
        images = self.images and resolve_name(self.images)
        return replace(self, path=(first, *others) if others else first, images=images)
