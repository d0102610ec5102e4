"""JSON parsing for the formats that use it."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from yolo_core.datasets.issues import InvalidSampleError


def parse_json[T](
    data: bytes, path: str, schema: TypeAdapter[T], object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> T:
    """Return the validated document, or raise InvalidSampleError with the position of the first fault."""
    try:
        return schema.validate_python(json.loads(data, object_hook=object_hook))
    except ValidationError as error:
        first_error = error.errors()[0]
        json_path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first_error["loc"][:3])
        message = f"{json_path.lstrip('.') or 'the top level'}: {first_error['msg']}"
        raise InvalidSampleError("bad-label", path, message) from None
    except json.JSONDecodeError as error:
        raise InvalidSampleError("bad-label", path, f"not valid JSON: {error.msg}", error.lineno) from None
    except (ValueError, RecursionError) as error:
        raise InvalidSampleError("bad-label", path, f"not valid JSON in UTF-8: {error}") from None
