"""Generates the settings reference from the configs: python -m pipelines.config.reference > docs/settings.md"""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from pipelines.config.base import Config, DataConfig
from pipelines.config.commands import COMMANDS

_INTRODUCTION = """# Settings

Each setting is a flag (`--image-size 608`), a key in the `--config` file (`image_size: 608`) and a field of the
command's config in Python. Flags override the file. Where the default is blank, the description gives it.
Every command also takes `--json`. `python -m pipelines.config.reference` writes this page.
"""
_SHARED_SECTION_TITLES = {Config: "Every command", DataConfig: "Commands that read a dataset"}
_SECTION_TITLES = _SHARED_SECTION_TITLES | {command.config_type: f"`{name}`" for name, command in COMMANDS.items()}


def format_page() -> str:
    return "\n".join([_INTRODUCTION, *map(_format_section, _SECTION_TITLES)])


def _format_section(config_type: type[Config]) -> str:
    """Return the section of `config_type`, without the rows that the section of its nearest base class has."""
    base_type = next((base for base in config_type.__mro__[1:] if base in _SECTION_TITLES), None)
    inherited_rows = _format_rows(base_type) if base_type else []
    rows = [row for row in _format_rows(config_type) if row not in inherited_rows]

    lines = [f"## {_SECTION_TITLES[config_type]}\n"]
    if base_type and config_type not in _SHARED_SECTION_TITLES:
        lines.append(f"{config_type.__doc__} It also takes the settings of {_SECTION_TITLES[base_type].lower()}.\n")
    if rows:
        lines += ["| Setting | Default | Meaning |", "|---|---|---|", *rows, ""]
    return "\n".join(lines)


def _format_rows(config_type: type[Config]) -> list[str]:
    return [
        f"| `{field.alias or name}` | {_format_default(field)} | {_format_description(field)} |"
        for name, field in config_type.model_fields.items()
    ]


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, [], {}):
        return ""
    return json.dumps(field.default).strip('"')


def _format_description(field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    choices_text = f" One of {', '.join(choices)}." if len(choices) > 1 else ""
    return f"{field.description}{choices_text}"


if __name__ == "__main__":
    print(format_page(), end="")
