import pytest

from pipelines.runtime import redaction


@pytest.fixture(autouse=True)
def clear_registered_uris(monkeypatch):
    monkeypatch.setattr(redaction, "_masks_by_secret", {})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at postgresql://u:a/b@host/db now", "at postgresql://***@host/db now"),
        ("s3://KEY:a/b@c@bucket", "s3://***@bucket"),
        ("https://token@host", "https://***@host"),
        ("mysql://host/db?user=u&password=a&b", "mysql://host/db?user=u&password=***"),
        ("with url: /?access_token=a/api (Caused by", "with url: /?access_token=*** (Caused by"),
    ],
)
def test_redact_credentials_in_an_unknown_uri(text, expected):
    assert redaction.redact_credentials(text) == expected


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("postgresql://u:a b'c@host/db", "postgresql://***@host/db"),
        ("https://a/b@host", "https://***@host"),
        ("http://host?x=a b", "http://host?***"),
        ("http://host/#a", "http://host/#***"),
        ("http://host?x=a@b", "http://***"),
        ("http://u:a?b@host", "http://***"),
        ("mssql://host;UID=u;PWD=a", "mssql://host;***"),
        ("u:a@host:5000", "***@host:5000"),
    ],
)
def test_redact_credentials_in_a_uri_from_the_environment(monkeypatch, uri, expected):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert redaction.redact_credentials(f"cannot reach {uri}.") == f"cannot reach {expected}."


@pytest.mark.parametrize(
    "text", ["s3://bucket/a@2x.png", "models:/mlflow@champion", "sqlite:////home/a@b/mlflow.db", "http://host:5000"]
)
def test_redact_credentials_keeps_other_text(text):
    redaction.register_uris(["postgresql://mlflow@host/db"])
    assert redaction.redact_credentials(text) == text
