"""Reading of a --config file. Scalars stay text, so that the type of each setting converts its value.

YAML 1.1 would read `name: 2024` as a number, `epochs: 010` as 8 and `epochs: yes` as 1.
"""

from collections.abc import Hashable
from typing import Any

import yaml

from yolo_core.errors import UserError

_IMPLICIT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _SettingsLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag in _IMPLICIT_TAGS]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen_keys = []
        for key_node, _ in node.value:
            if key_node.value in seen_keys:
                problem = f"the key {key_node.value!r} is repeated; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            seen_keys.append(key_node.value)
        return super().construct_mapping(node, deep)


def read_yaml_settings(path: str) -> dict[str, Any]:
    from pipelines.storage import filesystem  # importing pyarrow would double the time of --help

    try:
        settings = yaml.load(filesystem.read_bytes(path), _SettingsLoader)
    except OSError as error:
        raise UserError(f"--config: cannot read {path}: {error.strerror or error}") from None
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may contain a password
        location = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"--config: {path} is not valid YAML{location}: {problem}") from None
    except yaml.YAMLError:
        raise UserError(f"--config: {path} is not UTF-8 text; save it with that encoding") from None
    if not isinstance(settings, dict | None):
        raise UserError(f"--config: {path} must contain lines of `setting: value`")
    return settings or {}
