"""`ablation.json`: what an ablation stores in addition to its trials."""

from msgspec import Struct, field

from ...pipelines.utils.serialization import read_record, write_record
from ..storage.study_storage import StudyStorage
from .paper import PARENTS

METADATA_FILE = "ablation.json"


class Complexity(Struct, frozen=True):
    """A model's parameter count, and its GFLOPs per image."""

    params: int
    gflops: float


class AblationMetadata(Struct, frozen=True):
    """The relations between an ablation's rows. The defaults describe the paper's ablation.

    Attributes:
        from_paper: Whether the ablation starts with the paper's rows.
        parents: By row name, the name of the row that it modifies.
        complexities: By row name, the complexity at the paper's image size and class count.
    """

    from_paper: bool = True
    parents: dict[str, str] = field(default_factory=PARENTS.copy)
    complexities: dict[str, Complexity] = field(default_factory=dict, name="counts")


def read_ablation_metadata(study: StudyStorage) -> AblationMetadata:
    """Return the metadata of `study`, or the defaults if it has stored none."""
    path = study.directory / METADATA_FILE
    return read_record(path, AblationMetadata) if path.exists() else AblationMetadata()


def write_ablation_metadata(study: StudyStorage, metadata: AblationMetadata) -> None:
    """Store `metadata` in the directory of `study`."""
    write_record(study.directory / METADATA_FILE, metadata)
