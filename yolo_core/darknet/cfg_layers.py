"""The sections of a darknet `.cfg` file, and the options in them that determine a network's output."""

import configparser
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

_DISABLED_BY_DEFAULT = {
    "convolutional": (
        *("batch_normalize", "xnor", "binary", "bin_output", "flipped", "antialiasing", "coordconv"),
        *("sway", "rotate", "stretch", "stretch_sway", "dontload", "dontloadscales", "numload"),
    ),
    "maxpool": ("maxpool_depth", "antialiasing"),
    "route": ("group_id",),
    "reorg": ("reverse", "flatten", "extra"),
    "region": ("softmax", "background", "classfix"),
}
_OTHER_DEFAULTS = {
    "net": {"channels": "3"},
    "convolutional": {"activation": "logistic", "groups": "1", "dilation": "1", "share_index": "none"},
    "route": {"groups": "1"},
    "shortcut": {"activation": "linear", "weights_type": "none", "alpha": "1", "beta": "1"},
    "upsample": {"stride": "2", "scale": "1"},
    "reorg": {"stride": "1"},
    "region": {"coords": "4", "tree": "none"},
}


class Section(NamedTuple):
    type: str
    options: dict[str, str]


def parse_sections(text: str) -> list[Section]:
    """Raises configparser.Error."""
    section_indices = itertools.count()

    def number_section(line: str) -> str:
        """configparser merges sections of the same name."""
        return re.sub(r"^\[(\w+)\]", lambda match: f"[{match[1]} {next(section_indices)}]", line.strip())

    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#",), strict=False)
    parser.read_file(map(number_section, text.splitlines()), "the file")
    return [Section(name.split()[0].replace("network", "net"), dict(parser[name])) for name in parser.sections()]


def validate_same_layers(sections: Sequence[Section], expected_sections: Sequence[Section], arch: str) -> None:
    """Raise ValueError, naming the layer and the option, unless darknet computes the same for both cfgs."""
    if [section.type for section in sections] != [section.type for section in expected_sections]:
        raise ValueError(f"its sequence of layers differs from {arch}'s")
    for layer_index, (section, expected_section) in enumerate(zip(sections, expected_sections, strict=True), start=-1):
        expected_options = _resolve_options(expected_section, layer_index)
        for key, value in _resolve_options(section, layer_index).items():
            if value != expected_options[key]:
                location = "[net]" if section.type == "net" else f"layer {layer_index}, [{section.type}],"
                raise ValueError(
                    f"{location} has {key}={value}, but {arch} is supported only with {key}={expected_options[key]}"
                )


def _resolve_options(section: Section, layer_index: int) -> dict[str, str]:
    """Return the options that affect a layer's output, with darknet's defaults, and with absolute layer references."""
    options = section.options
    defaults = dict.fromkeys(_DISABLED_BY_DEFAULT.get(section.type, ()), "0") | _OTHER_DEFAULTS.get(section.type, {})
    resolved_options = {key: options.get(key, default) for key, default in defaults.items()}
    if section.type in ("convolutional", "maxpool"):
        resolved_options |= _resolve_window(section)
    if reference_key := {"route": "layers", "shortcut": "from"}.get(section.type):
        references = map(int, options[reference_key].split(","))
        resolved_options[reference_key] = ",".join(str(index + layer_index * (index < 0)) for index in references)
    return resolved_options


def _resolve_window(section: Section) -> dict[str, str]:
    """Return the size, strides and padding of a convolution or a pooling layer."""
    options = section.options
    stride = options.get("stride", "1")
    size = int(options.get("size", stride))
    if section.type == "maxpool":
        padding = int(options.get("padding", size - 1))
    else:
        padding = size // 2 if int(options.get("pad", 0)) else int(options.get("padding", 0))
    strides = {key: options.get(key, stride) for key in ("stride", "stride_x", "stride_y")}
    return {"size": str(size), **strides, "padding": str(padding)}
