"""Transfer of a job's files to a node and back.

Files are found by type while the call and its result are pickled, at any nesting depth:

- A `Path` in the call is uploaded, and the job's changes to it are mirrored locally.
- A `CachedDataset` is uploaded to the node's image cache, unless it is already there.
- A `Path` in the result becomes the corresponding local path.
"""

import hashlib
import io
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from msgspec.structs import replace

from ....blocks.backbones.timm_models import fetch_weights
from ....pipelines.data.image_cache import CachedDataset
from ....pipelines.energy import TargetSettings
from ....pipelines.utils.filesystem import atomic_write, get_cache_directory
from ..job import JobCall
from .agent import FileVersions
from .node import Node


class JobStaging:
    """The files of one attempt of a job.

    Args:
        node: The node that runs the attempt.
        before_transfer: Called before each transfer, which it may delay or abort by raising.

    Attributes:
        directory: The job's directory on the node, which also identifies the job there.
    """

    def __init__(self, node: Node, before_transfer: Callable[[], None]) -> None:
        self.directory = f"{node.scratch_directory}/jobs/{uuid.uuid4().hex}"
        self._node, self._before_transfer = node, before_transfer
        self._remote_paths: dict[Path, PurePosixPath] = {}  # by local path
        self._versions: FileVersions = {}

    def start_job(self, call: JobCall) -> None:
        """Upload the files that `call` refers to, and queue it on the node."""
        reduce_for_node = self._reduce_for_node

        class Pickler(pickle.Pickler):
            def reducer_override(self, obj: object) -> Any:
                return reduce_for_node(obj)

        Pickler(file := io.BytesIO()).dump(call)
        paths = self._remote_paths.items()
        directories = [str(remote if local.is_dir() else remote.parent) for local, remote in paths]
        self._versions = self._node.call("start_job", self.directory, directories, file.getvalue())

    def download_changes(self, versions: FileVersions) -> bool:
        """Replay the job's writes in order, and then its deletions, to reach `versions`.

        Returns:
            Whether the job wrote any file since the previous call.
        """
        changed = [path for path in versions if versions[path] != self._versions.get(path)]
        for remote_path in sorted(changed, key=versions.__getitem__):
            if local_path := self._find_local_path(remote_path):
                self._download_file(remote_path, local_path)
        for remote_path in self._versions.keys() - versions.keys():
            if local_path := self._find_local_path(remote_path):
                local_path.unlink(missing_ok=True)
        self._versions = versions
        return bool(changed)

    def unpickle_result(self, pickled: bytes) -> Any:
        """Unpickle the job's result from `pickled`, replacing each `Path` with a local one."""
        localize_path = self._localize_path

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                is_path = module.startswith("pathlib") and name in ("PosixPath", "WindowsPath")
                return localize_path if is_path else super().find_class(module, name)

        return Unpickler(io.BytesIO(pickled)).load()

    def _reduce_for_node(self, value: Any) -> Any:
        """Return the `__reduce__` tuple that rebuilds `value` on the node, after any upload."""
        match value:
            case Path():
                return Path, (str(self._upload_path(value)),)
            case CachedDataset():
                directory = f"{self._node.image_cache}/{Path(value.directory).name}"
                for path in value.list_files():
                    self._node.cache_file(path, f"{directory}/{path.name}", self._before_transfer)
                return replace(value, directory=directory).__reduce__()
            case TargetSettings():  # a power log measures the coordinator's machine
                return replace(value, power_log=None, power_column=None).__reduce__()
        return NotImplemented

    def _upload_path(self, path: Path) -> PurePosixPath:
        if path not in self._remote_paths:
            root = PurePosixPath(self.directory, str(len(self._remote_paths)), path.absolute().name)
            self._remote_paths[path] = root
            for file in _iter_visible_files(path):
                remote_path = root.joinpath(*file.relative_to(path).parts)
                with suppress(FileNotFoundError):  # other jobs may be using the directory
                    self._node.upload_file(file, str(remote_path), self._before_transfer)
        return self._remote_paths[path]

    def _find_local_path(self, remote_path: str) -> Path | None:
        for local_root, remote_root in self._remote_paths.items():
            if (path := PurePosixPath(remote_path)).is_relative_to(remote_root):
                return local_root.joinpath(*path.relative_to(remote_root).parts)
        return None

    def _localize_path(self, *parts: str) -> Path:
        """A file outside the job's arguments is downloaded to the cache."""
        remote_path = PurePath(*parts).as_posix()
        if not (local_path := self._find_local_path(remote_path)):
            key = hashlib.sha256(remote_path.encode()).hexdigest()[:16]
            local_path = get_cache_directory("returned") / key / PurePath(remote_path).name
            self._download_file(remote_path, local_path)
        return local_path

    def _download_file(self, remote_path: str, local_path: Path) -> None:
        self._before_transfer()
        if (content := self._node.call("read_file", remote_path)) is not None:
            with atomic_write(local_path, durable=True) as temporary_path:
                temporary_path.write_bytes(content)


def fetch_weight_files(backbone: str) -> dict[str, Path]:
    """Download the ImageNet weights of `backbone` on this machine.

    Returns:
        The files that timm needs to load them offline, by their path in the Hugging Face cache.
    """
    fetch_weights(backbone)
    import timm.models
    from huggingface_hub import constants

    config = timm.models.get_pretrained_cfg(backbone)
    if not (config and config.hf_hub_id):
        return {}
    cache = Path(constants.HF_HUB_CACHE)
    repository = cache / f"models--{config.hf_hub_id.replace('/', '--')}"
    revision_file = repository / "refs" / "main"
    snapshot = repository / "snapshots" / revision_file.read_text().strip()
    files = [revision_file, *_iter_visible_files(snapshot)]
    return {file.relative_to(cache).as_posix(): file for file in files}


def _iter_visible_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, or else the files below it. Temporary files are hidden."""
    return filter(Path.is_file, [path, *path.rglob("[!.]*")])
