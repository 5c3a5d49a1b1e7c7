"""The environment of the child processes that import MLflow.

The caller's process never imports MLflow, which therefore cannot stall a study, print, or change
the state of an MLflow that the caller is using.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

FORCED_ENV = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",  # otherwise the catalog is fetched from the network
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    # A pooled connection would keep using a database file that has been deleted.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
    "OPENBLAS_NUM_THREADS": "1",
}
# With MLflow's own defaults, a call to a server that is down blocks for minutes.
DEFAULT_ENV = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}


def build_mlflow_env() -> dict[str, str]:
    """Return the user's environment, which overrides `DEFAULT_ENV` but not `FORCED_ENV`."""
    return DEFAULT_ENV | os.environ | FORCED_ENV


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Speed up imports, which create many long-lived objects and little garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
