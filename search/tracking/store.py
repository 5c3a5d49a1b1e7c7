"""The location of the tracking store, and the redaction of its secrets. Imports no MLflow."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from ..storage.study_storage import STUDIES_DIRECTORY

_CREDENTIALS_PATTERN = re.compile(r"^([\w+.-]+://)?.*@", re.DOTALL)


class TrackingStore:
    """The store that `MLFLOW_TRACKING_URI` names, or by default `mlflow.db` in `root`.

    Attributes:
        uri: The tracking URI. It may contain a password, so it must never be shown or stored.
        redacted_uri: The location without secrets, for messages and links.
        is_server: Whether the store is an HTTP server, which keeps artifacts itself.
        is_database: Whether it is a SQL database, which records only the artifacts' paths.
        default_artifact_root: The artifact URI of experiments that lpsearch did not create.
    """

    def __init__(self, root: Path) -> None:
        user_uri = os.environ.get("MLFLOW_TRACKING_URI")
        self.root, self.default_database, self.is_default = root, root / "mlflow.db", not user_uri
        self.uri = user_uri or f"sqlite:///{quote(self.default_database.as_posix(), safe='/:')}"
        self.redacted_uri = _redact_uri(user_uri) if user_uri else str(self.default_database)
        self.is_server = self.uri.startswith(("http://", "https://"))
        self.is_database = self.uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))
        self.default_artifact_root = (root / STUDIES_DIRECTORY / ".artifacts").as_uri()

    def get_artifact_uri(self, study_name: str) -> str | None:
        """Return the artifact location of study `study_name`, or None if the store chooses it."""
        directory = self.root / STUDIES_DIRECTORY / study_name / "artifacts"
        return directory.resolve().as_uri() if self.is_database else None

    @property
    def remedy(self) -> str:
        """What the user can do if the store fails."""
        if self.is_default:
            return "If that file is corrupt, move it away: the runs are rebuilt from the records."
        return "Check MLFLOW_TRACKING_URI, or unset it to use mlflow.db."

    def format_error(self, error: BaseException) -> str:
        """Describe `error` in one line, without its message if that could quote a secret."""
        if not self.is_default and self.redacted_uri != self.uri:
            return f"{self.redacted_uri}: {getattr(error, 'error_code', type(error).__name__)}"
        return f"{self.redacted_uri}: {error}".splitlines()[0]


def _redact_uri(uri: str) -> str:
    """Secrets may be in the query and may be unescaped, so a URL parser could miss them."""
    before_query, _, query = uri.partition("?")
    if "@" in query:  # either the password contains the `?`, or the query contains the `@`
        before_query += "@..."
    return _CREDENTIALS_PATTERN.sub(r"\1", before_query)
