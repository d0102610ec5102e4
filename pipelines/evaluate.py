"""`eval`: the metrics of a model on labeled images, with a report of its errors."""

from pipelines.config.inference import EvalConfig
from pipelines.config.result import CommandResult
from pipelines.evaluation.evaluator import Evaluator, format_image_count
from pipelines.evaluation.report import (
    COCO_RESULTS_FILE_NAME,
    METRICS_FILE_NAME,
    OUTPUT_NAMES,
    ClassMetrics,
    ConfusionMatrix,
    EvaluationReport,
    WorstImage,
)
from pipelines.inference.model_loading import read_model_file
from pipelines.runtime.command import run_as_command
from pipelines.runtime.console import format_table
from pipelines.storage import filesystem, outputs


class EvalResult(CommandResult):
    model: str
    dataset_fingerprint: str
    split: str
    images: int
    left_out: int
    """The number of the split's images that were not evaluated because the model trained on them."""
    metrics: dict[str, float]
    """The twelve COCO metrics, `voc07_ap50` and `voc12_ap50`, each in 0..1."""
    classes: dict[str, ClassMetrics]
    unknown_classes: list[str]
    min_score: float
    confusion: ConfusionMatrix
    worst: list[WorstImage]
    folder: str
    coco_results: str

    def format_summary(self) -> str:
        class_rows = []
        for name, metrics in self.classes.items():
            values = metrics.model_dump(exclude={"boxes"}).values()
            class_rows.append([name, f"{metrics.boxes:,}", *(f"{value:.3f}" for value in values)])
        lines = [
            f"{self.model} on {format_image_count(self.images, self.split, self.left_out)}",
            f"  COCO  {self._format_metrics('ap', 'ap50', 'ap75', 'ap_small', 'ap_medium', 'ap_large')}",
            f"        {self._format_metrics('ar1', 'ar10', 'ar100', 'ar_small', 'ar_medium', 'ar_large')}",
            f"  VOC   {self._format_metrics('voc07_ap50', 'voc12_ap50')}",
            "",
            *format_table(["class", *ClassMetrics.model_fields], class_rows),
            f"Precision and recall are at a score of {self.min_score:g} and IoU 0.5.",
            "",
            f"Curves, confusion matrix, worst images and COCO results: {self.folder}",
        ]
        return "\n".join(lines)

    def _format_metrics(self, *names: str) -> str:
        return "  ".join(f"{name} {self.metrics[name]:.3f}" for name in names if name in self.metrics)


@run_as_command
def evaluate(config: EvalConfig) -> EvalResult:
    model_file = read_model_file(config.model, config)
    evaluator = Evaluator(config, {config.model: model_file})
    output_directory = config.out or outputs.make_output_directory_name(config.storage, "eval", model_file.spec.arch)
    input_paths = [config.model, *config.data, *([config.images] if config.images else [])]
    with outputs.stage_outputs(
        output_directory, OUTPUT_NAMES, input_paths, overwrite=config.overwrite
    ) as staging_directory:
        evaluation = evaluator.evaluate_model(config.model)
        min_score = model_file.spec.score_threshold if config.min_score is None else config.min_score
        report = EvaluationReport(evaluator, evaluation, min_score)
        report.write_plots(staging_directory)
        report.write_coco_results(staging_directory)
        result = EvalResult(
            model=config.model,
            dataset_fingerprint=evaluator.manifest.fingerprint,
            split=config.split,
            images=len(evaluator.split),
            left_out=evaluator.excluded_image_count,
            metrics=evaluation.metrics.by_name,
            classes=report.compute_class_metrics(),
            unknown_classes=evaluation.unknown_classes,
            min_score=min_score,
            confusion=report.confusion_matrix,
            worst=report.write_worst_images(staging_directory, output_directory),
            folder=output_directory,
            coco_results=f"{output_directory}/{COCO_RESULTS_FILE_NAME}",
        )
        filesystem.write_bytes(f"{staging_directory}/{METRICS_FILE_NAME}", result.model_dump_json(indent=2).encode())
    return result
