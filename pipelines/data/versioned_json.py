"""Read the JSON files that describe a prepared dataset."""

from pydantic import BaseModel, ValidationError

from pipelines.storage import filesystem
from yolo_core.errors import UserError, validate_format_version


class _VersionHeader(BaseModel):
    format_version: int = 1


def read_versioned_json[Record: BaseModel](uri: str, record_type: type[Record], supported_version: int) -> Record:
    """Parse the file `uri`. Its version is checked first, since a newer one explains any unknown key."""
    data = filesystem.read_bytes(uri)
    try:
        validate_format_version(_VersionHeader.model_validate_json(data).format_version, supported_version, uri)
        return record_type.model_validate_json(data)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"])) or "the top level"
        raise UserError(
            f"{uri} is invalid: {key}: {first_error['msg']}\nDelete its directory, and prepare the source again."
        ) from None
