"""Parse data.yaml. Every scalar stays a string, so that a class may be named `no` or `007`."""

from typing import Any

import yaml

from yolo_core.datasets.records import normalize_class_name
from yolo_core.errors import UserError


def parse_settings(data: bytes, path: str) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the settings and their line numbers."""
    try:
        for event in yaml.parse(data, yaml.BaseLoader):
            if isinstance(event, yaml.AliasEvent):
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise UserError(f"{path}:{line}: YAML aliases are not supported; replace the alias with its value")
        root_node = yaml.compose(data, yaml.BaseLoader)
        settings = yaml.load(data, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not root_node or not isinstance(settings, dict):
        raise UserError(f"{path} must contain `names`, and paths for `train` and `val`")
    _validate_unique_keys(root_node, path)
    for key_node, value_node in root_node.value:
        if key_node.value == "names" and isinstance(value_node, yaml.MappingNode):
            _validate_unique_keys(value_node, path)
    return settings, {key.value: key.start_mark.line + 1 for key, _ in root_node.value}


def parse_class_names(names: object, location: str) -> dict[int, str]:
    """Return the names by class id, given the value of `names`."""
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not (names and isinstance(names, dict)) or not all(
        class_id.isdecimal() and isinstance(name, str) for class_id, name in names.items()
    ):
        raise UserError(f"{location}: `names` must be a list of class names, or a map from ids to names")
    class_names = dict(sorted((int(class_id), normalize_class_name(name)) for class_id, name in names.items()))
    for class_id, name in class_names.items():
        if not name:
            raise UserError(f"{location}: class {class_id} in `names` has an empty name; name it")
    return class_names


def _validate_unique_keys(mapping_node: yaml.Node, path: str) -> None:
    """PyYAML would keep only the last value of a repeated key."""
    seen_keys = set()
    for key_node, _ in mapping_node.value:
        key = int(key_node.value) if key_node.value.isdecimal() else key_node.value
        if key in seen_keys:
            raise UserError(f"{path}:{key_node.start_mark.line + 1}: the key `{key}` is repeated; make the keys unique")
        seen_keys.add(key)
