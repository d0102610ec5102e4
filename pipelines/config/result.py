"""The base class of every command's return value."""

from pydantic import BaseModel


class CommandResult(BaseModel):
    """What a command returns. `--json` prints its fields."""

    def format_summary(self) -> str:
        """Return the plain text that is printed without `--json`."""
        raise NotImplementedError

    @property
    def exit_code(self) -> int:
        return 0
