"""The child process that serves the MLflow UI.

It sends the port that it bound, receives the tracking URI and the default artifact root, and sends
"ready" once it can serve requests.
"""

import os
import socket
import sys

from ..executors.child_process import Connection
from .environment import suspend_gc

HOST = "127.0.0.1"  # MLflow has no authentication
# Fixed, because browsers store settings per port. On macOS, AirPlay uses MLflow's default of 5000.
UI_PORT = 5055
# On a first visit, MLflow opens its assistant over a quarter of the page. No setting prevents it.
START_PATH = "/start"
START_PAGE = """<script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
localStorage.setItem("mlflow.assistant.panelOpen_v1", "false");
location.replace("/" + location.hash);
</script>"""


def serve() -> None:
    """Serve on the port given as the command-line argument, until the parent exits."""
    connection = Connection.connect_to_parent()
    try:
        listener = socket.create_server((HOST, int(sys.argv[1])))
    except OSError as error:
        sys.exit(os.strerror(error.errno or 0))
    connection.send(listener.getsockname()[1])
    messages = connection.listen_to_parent()

    # The application of `mlflow server`, in one process instead of 16.
    with suspend_gc():
        import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
        import uvicorn
        from mlflow.server.fastapi_app import app
        from mlflow.server.handlers import initialize_backend_stores
        from starlette.responses import HTMLResponse
        from starlette.routing import Route

    app.router.routes.insert(0, Route(START_PATH, lambda _: HTMLResponse(START_PAGE)))
    uri, artifact_root = messages.get()
    initialize_backend_stores(uri, uri, artifact_root)
    connection.send("ready")
    # The application's startup hook would remove the assistant containers of other MLflow servers.
    uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off")).run([listener])
