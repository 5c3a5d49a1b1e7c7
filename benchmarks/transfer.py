"""What `--init` and `--unlabeled` gain, with `mobile` at 128 px and one seed.

    python benchmarks/transfer.py HIGHWAY BCCD --work DIR [LEG ...]

Each leg is one `train`, which resumes if it was interrupted. The legs of a dataset take about the
same number of steps, but for the fine-tuning, which takes a third. A quarter of a dataset is every
fourth training image, and the others are its unlabeled images.
"""

import argparse
import os
from pathlib import Path

import figures
from dataset_copies import write_splits

from lpsearch import pipelines, search

IMAGE_SIZE, EPOCHS = 128, {"highway": 16, "bccd": 60}
NEW_CLASS = "truck"
DETR = "hf:facebook/detr-resnet-50"


class Experiment:
    """The legs on the dataset at `path`, in the directory `work`."""

    def __init__(self, path: Path, work: Path) -> None:
        self.path, self.work, self.epochs = path, work / path.name, EPOCHS[path.name]
        self.dataset = dataset = pipelines.load_dataset(path)
        train, val = dataset.splits["train"], dataset.splits["val"]
        quarter = {"train": train[::4], "val": val}
        self.quarter = write_splits(self.work / "quarter", dataset.classes, quarter)
        self.val_only = write_splits(self.work / "val-only", dataset.classes, {"val": val})
        self.train_images = tuple(sample.image for sample in train)
        self.unlabeled = tuple(image for i, image in enumerate(self.train_images) if i % 4)

    def train(
        self, name: str, data: Path, epochs: int, classes: tuple | None = None, **fields: object
    ) -> dict:
        choice = pipelines.DataChoice(str(data), classes=classes)
        settings = search.Settings(
            data=choice,
            epochs=epochs,
            image_size=IMAGE_SIZE,
            device="cpu",
            root=self.work,
            **fields,
        )
        result = search.train_model("mobile", self.work / name, settings)
        assessment = pipelines.score_model(self.work / name, *pipelines.load_split(choice), "cpu")
        aps = {entry.name: entry.ap50_95 for entry in assessment.classes}
        return {"epochs": epochs, "map50_95": round(result.map50_95, 4), "classes": aps}

    def run_leg(self, leg: str, other: Experiment) -> dict:
        teacher, epochs = self.work / "taught/model-labels/teacher", self.epochs
        match leg:
            case "all":
                return self.train(leg, self.path, epochs)
            case "quarter-only":
                return self.train(leg, self.quarter, 4 * epochs)
            case "taught":
                result = self.train(leg, self.quarter, epochs, unlabeled=self.unlabeled)
                validation = pipelines.load_split(pipelines.DataChoice(str(self.path)))
                accuracy = pipelines.score_model(teacher, *validation, "cpu").accuracy
                return result | {"teacher_map50_95": round(accuracy.map50_95, 4)}
            case "unrelated-frames":  # the other dataset's images hold none of the classes
                return self.train(
                    leg, self.quarter, 4 * epochs, unlabeled=other.train_images, teacher=teacher
                )
            case "old-classes":
                classes = tuple(name for name in self.dataset.classes if name != NEW_CLASS)
                return self.train(leg, self.path, epochs, classes)
            case "fine-tuned":
                return self.train(leg, self.path, epochs // 3, init=self.work / "old-classes")
            case "detr":
                options = pipelines.ModelOptions(class_map={"motorcycle": "motorbike"})
                return self.train(
                    leg,
                    self.val_only,
                    epochs,
                    unlabeled=self.train_images,
                    teacher=DETR,
                    model_options=options,
                )
        raise ValueError(f"Unknown leg {leg!r}.")


LEGS = [f"{name}/{leg}" for name in EPOCHS for leg in ("all", "quarter-only", "taught")]
LEGS += [f"highway/{leg}" for leg in ("unrelated-frames", "old-classes", "fine-tuned", "detr")]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs=2, type=lambda text: Path(text).absolute())
    parser.add_argument("legs", nargs="*", default=LEGS, help=", ".join(LEGS))
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    arguments = parser.parse_intermixed_args()
    os.environ["LPSEARCH_CACHE"] = str(arguments.work / "cache")
    experiments = {path.name: Experiment(path, arguments.work) for path in arguments.datasets}
    for dataset_name, _, leg_name in (leg.partition("/") for leg in arguments.legs):
        [other] = (each for name, each in experiments.items() if name != dataset_name)
        result = experiments[dataset_name].run_leg(leg_name, other)
        figures.record("transfer", f"{dataset_name}/{leg_name}", result)
