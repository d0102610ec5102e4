"""The command line. Flags and help are generated from the configs; a command's module is imported when it runs."""

import contextlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NoReturn, get_type_hints

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from pipelines.config.base import Config, format_validation_error
from pipelines.config.commands import COMMANDS, Command
from pipelines.config.result import CommandResult
from pipelines.runtime.environment import freeze_gc_after_imports, use_mlflow_defaults
from pipelines.runtime.exit_status import exit_on_failure
from pipelines.runtime.memory import configure_glibc_malloc
from yolo_core.errors import UserError

_JSON_PARAMETER = inspect.Parameter(
    "json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, Parameter(help="Print the result as one JSON object.", negative=())],
)


def main(commands: Mapping[str, Command] = COMMANDS) -> NoReturn:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with exit_on_failure():
        try:
            _build_app(commands)(exit_on_error=False, print_error=False)
        except CycloptsError as error:
            raise UserError(str(error)) from None
    sys.exit(0)


def _build_app(commands: Mapping[str, Command]) -> App:
    app = App(
        name="yolo-ray",
        help="Train YOLO detectors on Ray, from labeled images to a registered model.",
        suppress_keyboard_interrupt=False,
    )
    # Registering a command takes time, so all are registered only if the arguments select none.
    selected_names = [name for name in sys.argv[1:2] if name in commands]
    for name in selected_names or commands:
        app.command(_build_handler(commands[name]), name=name, help_format="plaintext")
    return app


def _build_handler(command: Command) -> Callable[..., int]:
    """Return a function with one parameter per setting, for cyclopts to parse the arguments into.

    It receives only the flags that were given, so that the YAML file can supply the other settings.
    """
    config_type = command.config_type

    def handle_command(*args: Any, json: bool = False, **flags: Any) -> int:
        explicit_settings = dict(zip(config_type.positional, args, strict=False)) | flags
        try:
            config = config_type.model_validate(explicit_settings)
        except ValidationError as error:
            raise UserError(format_validation_error(error)) from None
        result = _run_command(command, config)
        _print_result(result.model_dump_json() if json else result.format_summary())
        return result.exit_code

    parameters = [*_build_parameters(config_type), _JSON_PARAMETER]
    handle_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    handle_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    handle_command.__doc__ = config_type.__doc__
    return handle_command


def _build_parameters(config_type: type[Config]) -> list[inspect.Parameter]:
    # The hints lack pydantic's constraints, so the config reports a violation and cyclopts does not.
    type_hints = get_type_hints(config_type)
    non_keyword_names = {*config_type.positional, *config_type.yaml_only}
    keyword_names = [name for name in config_type.model_fields if name not in non_keyword_names]
    return [_build_parameter(config_type, name, type_hints[name]) for name in [*config_type.positional, *keyword_names]]


def _build_parameter(config_type: type[Config], name: str, type_hint: Any) -> inspect.Parameter:
    field = config_type.model_fields[name]
    default = None if field.is_required() or field.default_factory else field.default
    flag = Parameter(
        help=field.description,
        show_default=default not in (None, [], {}),
        consume_multiple=isinstance(default, list),
        negative_iterable=(),
        negative_none=(),
    )
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if name in config_type.positional else inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.alias or name, kind, default=default, annotation=Annotated[type_hint | None, flag])


def _run_command(command: Command, config: Config) -> CommandResult:
    # Libraries print to stdout, which is reserved for the result.
    with contextlib.redirect_stdout(sys.stderr), use_mlflow_defaults():
        with freeze_gc_after_imports():
            function: Callable[[Config], CommandResult] = pkgutil.resolve_name(command.function_path)
            _configure_process(command)
        return function(config)


def _configure_process(command: Command) -> None:
    """Apply the irreversible, process-wide settings that a command function must not impose on a host program."""
    if command.decodes_images:
        from yolo_core.images import configure_image_libraries  # --help must not import OpenCV

        configure_image_libraries()
    if command.tunes_malloc:
        configure_glibc_malloc()


def _print_result(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the flush at exit would raise it again
        if not isinstance(error, BrokenPipeError):  # as with `| head`
            raise
