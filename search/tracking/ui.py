"""The MLflow UI, opened on a study's Pareto chart."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from ...blocks.errors import InputError
from ..analysis.results import load_results
from ..executors.child_process import Connection
from ..reporting.front_image import update_chart
from ..storage.study_storage import StudyStorage
from .environment import build_mlflow_env
from .store import TrackingStore
from .ui_server import HOST, START_PATH, UI_PORT
from .view import build_start_route
from .writer import SyncProgress
from .writer_process import TrackingError, WriterProcess

LINK_DELAY_SECONDS = 4  # after this, the link waits only for the front, not for the other runs


class UiSession(NamedTuple):
    """An open MLflow UI.

    Attributes:
        link: The URL of the study's Pareto chart.
        catch_up: Blocks until MLflow has every run.
        wait: Blocks while the server runs, and raises `InputError` if it exits. None if
            `MLFLOW_TRACKING_URI` names a server.
    """

    link: str
    catch_up: Callable[[], object]
    wait: Callable[[], None] | None


@contextmanager
def open_ui(
    name: str | None = None, *, port: int = UI_PORT, root: Path = Path()
) -> Iterator[UiSession]:
    """Synchronize a study to MLflow, and serve the UI on 127.0.0.1 within the context.

    If `MLFLOW_TRACKING_URI` names a server, the link points to it, and no server is started.

    Args:
        name: The study's name. None selects the newest study.
        port: The TCP port. 0 selects any free port.
        root: The directory that contains `studies/`.

    Raises:
        InputError: The study does not exist, `port` is unavailable, or MLflow fails.
    """
    store = TrackingStore(root.absolute())
    if (
        not (name or StudyStorage.list_names(root))
        and store.is_default
        and store.default_database.exists()
    ):
        with ExitStack() as stack:  # only `train` has run here
            (server := _ServerProcess(stack, store, port)).start_serving()
            yield UiSession(f"{server.url}#/experiments", lambda: None, server.wait)
        return
    link_at, study = time.monotonic() + LINK_DELAY_SECONDS, StudyStorage.find(root, name)
    with ExitStack() as stack:
        background = stack.enter_context(ThreadPoolExecutor(1))
        # Both children import MLflow while this process draws the chart.
        writer = stack.enter_context(closing(WriterProcess(study)))
        server = None if writer.store.is_server else _ServerProcess(stack, writer.store, port)
        with suppress(OSError):  # the writer reports a disk error
            update_chart(study, load_results(study), every_point=True)

        updates = _sync_all(writer)
        progress = next(
            p for p in updates if p.is_complete or (p.has_front and time.monotonic() > link_at)
        )
        catch_up = background.submit(deque, updates, maxlen=0).result
        base_url = server.url if server else f"{writer.store.redacted_uri.rstrip('/')}/"
        link = base_url + build_start_route(progress.experiment_id, progress.chart_run_id)
        if server:
            server.start_serving()
            yield UiSession(link, catch_up, server.wait)
        else:
            yield UiSession(link, catch_up, None)
            catch_up()


def _sync_all(writer: WriterProcess) -> Iterator[SyncProgress]:
    try:
        yield from writer.sync_all()
    except TrackingError as error:
        raise InputError(f"MLflow could not be updated ({error}). {writer.store.remedy}") from None


class _ServerProcess:
    """The parent's handle on a `ui_server` process, which is killed when `stack` closes."""

    def __init__(self, stack: ExitStack, store: TrackingStore, port: int) -> None:
        self._store = store
        self._log = stack.enter_context(TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self._process, self._connection = Connection.launch_child(
            f"{__package__}.ui_server", str(port), env=build_mlflow_env(), stderr=self._log
        )
        stack.enter_context(self._process)
        stack.callback(self._connection.close_output)  # `Popen` would raise on a broken pipe
        stack.callback(self._process.kill)
        if not (bound_port := self._connection.receive()):
            raise InputError(
                f"Cannot serve on port {port} of {HOST}: {self._read_exit_reason()}. "
                "Pass another --port, or 0 for any free port."
            )
        self.url = f"http://{HOST}:{bound_port}{START_PATH}"

    def start_serving(self) -> None:
        self._connection.send((self._store.uri, self._store.default_artifact_root))
        if not self._connection.receive():
            self.wait()

    def wait(self) -> None:
        """Block until the server exits, which is always an error."""
        self._connection.receive()
        cause = self._store.format_error(RuntimeError(self._read_exit_reason()))
        raise InputError(f"The MLflow server exited ({cause}). Run `lpsearch ui` again.")

    def _read_exit_reason(self) -> str:
        exit_code = self._process.wait()
        self._log.seek(0)
        return self._log.read().strip().rpartition("\n")[2] or f"exit code {exit_code}"
