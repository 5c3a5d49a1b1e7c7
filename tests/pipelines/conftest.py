import numpy as np
import pytest
from PIL import Image

from lpsearch.pipelines import Dataset, Sample
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.utils.serialization import compute_digest


@pytest.fixture(scope="session")
def painted_set(tmp_path_factory):
    """Builds a dataset from scenes: (width, height, [(label, box, *flags)]).

    Class n is drawn in channel n, on black.
    """

    def make_dataset(scenes):
        directory, samples = tmp_path_factory.mktemp("painted"), []
        for index, (width, height, objects) in enumerate(scenes):
            pixels = np.zeros((height, width, 3), np.uint8)
            for label, (x1, y1, x2, y2), *_ in objects:
                pixels[y1:y2, x1:x2, label] = 255
            Image.fromarray(pixels).save(path := directory / f"{index}.png")
            boxes = np.array([item[1] for item in objects], np.float32).reshape(-1, 4)
            labels = np.array([item[0] for item in objects], np.int64)
            flags = (np.array([f in o for o in objects], bool) for f in ("difficult", "crowd"))
            samples.append(Sample(path, width, height, boxes, labels, *flags))
        splits = {"train": samples, "val": samples}
        return Dataset(
            "painted", "yolo", ("red", "green", "blue"), splits, (), (), compute_digest(scenes)
        )

    return make_dataset


@pytest.fixture(scope="session")
def painted_split(painted_set):
    return lambda scenes, size=64: cache_images(painted_set(scenes), [size]).open_split(
        "train", size
    )
