"""Errors that the command line reports as a message, without a traceback."""


class UserError(Exception):
    """Invalid input that the user can fix. The message names the file or flag, and the fix."""


class RunError(Exception):
    """A correctly configured job failed."""


def validate_format_version(version: int, supported_version: int, file_name: str) -> None:
    """Raise UserError if a stored file's `format_version` is above `supported_version`."""
    if version > supported_version:
        raise UserError(
            f"{file_name} was written by a newer yolo-ray (format_version {version}; this release reads up to "
            f"{supported_version}); upgrade to read it"
        )
