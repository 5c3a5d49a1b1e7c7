"""Experiment names on Databricks, against a fake workspace on the loopback interface."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from lpsearch.search.tracking.experiment import qualify_name
from lpsearch.search.tracking.store import TrackingStore


class WorkspaceHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_user_query = self.path.endswith("/scim/v2/Me")
        self.send_response(200 if is_user_query else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"userName": "me@example.com"}).encode())


def test_experiment_name_is_a_path_in_the_workspace(tmp_path, monkeypatch):
    assert qualify_name(TrackingStore(tmp_path), "study") == "study"
    with HTTPServer(("127.0.0.1", 0), WorkspaceHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
        monkeypatch.setenv("DATABRICKS_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DATABRICKS_TOKEN", "token")
        name = qualify_name(TrackingStore(tmp_path), "study")
        server.shutdown()
    assert name == "/Users/me@example.com/study"
