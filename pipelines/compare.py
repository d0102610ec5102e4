"""`compare`: the metrics of two models on the same images."""

from pydantic import BaseModel

from pipelines.config.inference import CompareConfig
from pipelines.config.result import CommandResult
from pipelines.evaluation.evaluator import Evaluator, format_image_count
from pipelines.inference.model_loading import read_model_file
from pipelines.runtime.command import run_as_command
from pipelines.runtime.console import format_table


class MetricComparison(BaseModel):
    first: float
    second: float
    difference: float
    """`second - first`."""


class CompareResult(CommandResult):
    first: str
    second: str
    dataset_fingerprint: str
    split: str
    images: int
    left_out: int
    """The number of the split's images that were not evaluated because either model trained on them."""
    metrics: dict[str, MetricComparison]
    classes: dict[str, MetricComparison]
    """COCO AP of each class that has ground truth."""

    def format_summary(self) -> str:
        columns = list(MetricComparison.model_fields)
        classes_by_difference = sorted(self.classes, key=lambda name: self.classes[name].difference)
        rows = [
            *(_format_row(name, comparison) for name, comparison in self.metrics.items()),
            [""] * (1 + len(columns)),
            ["ap by class", *columns],
            *(_format_row(name, self.classes[name]) for name in classes_by_difference),
        ]
        lines = [
            f"On {format_image_count(self.images, self.split, self.left_out)}",
            f"  first   {self.first}",
            f"  second  {self.second}",
            "",
            *format_table(["metric", *columns], rows),
        ]
        return "\n".join(lines)


@run_as_command
def compare(config: CompareConfig) -> CompareResult:
    evaluator = Evaluator(config, {uri: read_model_file(uri, config) for uri in (config.first, config.second)})
    first = evaluator.evaluate_model(config.first).metrics
    second = evaluator.evaluate_model(config.second).metrics
    class_comparisons = _compare_values(first.coco.class_ap, second.coco.class_ap)
    return CompareResult(
        first=config.first,
        second=config.second,
        dataset_fingerprint=evaluator.manifest.fingerprint,
        split=config.split,
        images=len(evaluator.split),
        left_out=evaluator.excluded_image_count,
        metrics=_compare_values(first.by_name, second.by_name),
        classes={evaluator.classes[label]: comparison for label, comparison in class_comparisons.items()},
    )


def _compare_values[Key](first: dict[Key, float], second: dict[Key, float]) -> dict[Key, MetricComparison]:
    return {
        key: MetricComparison(first=first[key], second=second[key], difference=second[key] - first[key])
        for key in first
    }


def _format_row(name: str, comparison: MetricComparison) -> list[str]:
    return [name, f"{comparison.first:.3f}", f"{comparison.second:.3f}", f"{comparison.difference:+.3f}"]
