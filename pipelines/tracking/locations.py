"""The URIs of MLflow's local database and artifacts. MLflow and SQLAlchemy percent-decode the paths in them."""

import re
from pathlib import Path
from urllib.parse import quote

DATABASE_FILE_NAME = "mlflow.db"
ARTIFACT_DIRECTORY_NAME = "mlflow"

_URI_DELIMITER = re.compile(r"[%?#]")


def format_sqlite_uri(database_path: Path) -> str:
    return "sqlite:///" + _URI_DELIMITER.sub(lambda match: quote(match[0]), str(database_path))


def format_artifact_location(directory: Path) -> str:
    """Return the absolute path `directory` in a form that MLflow takes literally."""
    return directory.as_uri() if _URI_DELIMITER.search(str(directory)) else str(directory)
