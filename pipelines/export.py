"""`export`: a model as an ONNX file, or as darknet's weights, cfg and names files."""

from pipelines.config.inference import ExportConfig
from pipelines.config.result import CommandResult
from pipelines.inference.model_loading import read_model_file
from pipelines.runtime.command import run_as_command
from pipelines.storage import filesystem, outputs
from yolo_core.darknet.cfg_writer import export_darknet
from yolo_core.errors import UserError

_SUFFIXES_BY_FORMAT = {"onnx": (".onnx",), "darknet": (".weights", ".cfg", ".names")}
"""The first suffix is that of the main file, which `--out` may name."""
_DEFAULT_FILE_STEM = "model"


class ExportResult(CommandResult):
    format: str
    files: list[str]
    largest_differences: dict[str, float] | None = None
    """Between onnxruntime and PyTorch: `boxes` in pixels, and `scores`."""
    warning: str | None = None

    def format_summary(self) -> str:
        lines = list(self.files)
        if self.largest_differences:
            box_difference, score_difference = self.largest_differences["boxes"], self.largest_differences["scores"]
            lines.append(
                f"Checked with onnxruntime: boxes within {box_difference:.2g} pixels, scores {score_difference:.2g}."
            )
        if self.warning:
            lines.append(self.warning)
        return "\n".join(lines)


@run_as_command
def export(config: ExportConfig) -> ExportResult:
    model_file = read_model_file(config.model, config)
    output_path = config.out or outputs.make_output_directory_name(config.storage, "export", model_file.spec.arch)
    output_directory, file_stem = _split_output_path(output_path, config.format)
    file_names = [file_stem + suffix for suffix in _SUFFIXES_BY_FORMAT[config.format]]

    differences = warning = None
    with outputs.stage_outputs(
        output_directory, file_names[::-1], [config.model], overwrite=config.overwrite
    ) as staging_directory:
        if config.format == "onnx":
            from yolo_core.onnx_export import export_onnx  # ONNX is an optional dependency

            onnx_data, differences = export_onnx(model_file)
            data_by_suffix = {".onnx": onnx_data}
        else:
            data_by_suffix, warning = export_darknet(model_file, new_coords=config.new_coords)
        for suffix, data in data_by_suffix.items():
            filesystem.write_bytes(f"{staging_directory}/{file_stem}{suffix}", data)

    paths = [f"{output_directory}/{file_name}" for file_name in file_names]
    return ExportResult(format=config.format, files=paths, largest_differences=differences, warning=warning)


def _split_output_path(output_path: str, requested_format: str) -> tuple[str, str]:
    """Return the output directory and the file stem. `output_path` is a directory or the main file."""
    for format_name, (main_suffix, *_) in _SUFFIXES_BY_FORMAT.items():
        if output_path.endswith(main_suffix):
            if format_name != requested_format:
                raise UserError(f"--out: a {main_suffix} file needs --format {format_name}")
            output_directory, _, file_stem = output_path.removesuffix(main_suffix).rpartition("/")
            return output_directory, file_stem
    return output_path, _DEFAULT_FILE_STEM
