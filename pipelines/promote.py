"""`promote` and `rollback`: move an alias of a registered model, and record the decision."""

from pipelines.config.inference import PromoteConfig, RollbackConfig
from pipelines.config.result import CommandResult
from pipelines.evaluation.evaluator import Evaluator, format_classes, format_image_count
from pipelines.inference.model_loading import read_model_file
from pipelines.runtime.command import run_as_command
from pipelines.tracking import registry
from pipelines.tracking.aliases import ModelAlias
from pipelines.tracking.client import create_client
from yolo_core.errors import UserError
from yolo_core.metrics.summary import EvaluationMetrics

REFUSAL_EXIT_CODE = 3
"""Lets CI distinguish a refused promotion from a `RunError` (1) and a `UserError` (2)."""


class PromoteResult(CommandResult):
    promoted: bool
    """Whether the candidate now has the alias."""
    alias: str
    candidate: str
    holder: str | None
    """The version that had the alias before the command."""
    metric: str
    margin: float
    class_margin: float
    candidate_score: float
    holder_score: float | None
    lost_classes: dict[str, float]
    """The decrease of `metric` for each class where it exceeds `class_margin`, largest first."""
    dataset_fingerprint: str
    split: str
    images: int
    left_out: int
    """The number of the split's images that were not evaluated because either version trained on them."""
    why: str
    reason: str | None

    def format_summary(self) -> str:
        decision = f"{self.candidate} is" if self.promoted else f"Refused: {self.holder} stays"
        return f"{decision} @{self.alias}. {self.why}"

    @property
    def exit_code(self) -> int:
        return 0 if self.promoted else REFUSAL_EXIT_CODE


class RollbackResult(CommandResult):
    alias: str
    withdrawn: str
    restored: str
    reason: str | None

    def format_summary(self) -> str:
        return f"{self.restored} is @{self.alias} again, in place of {self.withdrawn}."


@run_as_command
def promote(config: PromoteConfig) -> PromoteResult:
    client = create_client(config.tracking_uri, config.storage)
    candidate = registry.find_version(client, config.model)
    candidate_version = str(candidate.version)
    alias = ModelAlias(client, candidate.name, config.alias)
    with registry.translate_mlflow_errors(client, f"cannot promote {config.model}"):
        current_version = alias.get_current_version()
        result = _decide_promotion(config, alias, candidate_version, current_version)
        if result.promoted and candidate_version != current_version:
            alias.promote_version(candidate_version, expected_current_version=current_version)
        alias.record_decision(candidate_version, "promotion", result.model_dump_json())
    return result


@run_as_command
def rollback(config: RollbackConfig) -> RollbackResult:
    client = create_client(config.tracking_uri, config.storage)
    alias = ModelAlias(client, config.name, config.alias)
    with registry.translate_mlflow_errors(client, f"cannot roll back {config.name}"):
        current_version = alias.get_current_version()
        if current_version is None:
            raise UserError(f"no version of {config.name} is @{config.alias}; check --alias, or promote a version")
        current_uri = alias.get_version_uri(current_version)
        history = alias.get_restorable_history(current_version)
        if not history:
            raise UserError(f"no version was @{config.alias} before {current_uri}; promote another version instead")
        restored_uri = alias.get_version_uri(history[-1])
        read_model_file(restored_uri, config).build_network()  # raises if that version no longer loads

        alias.restore_version(history, expected_current_version=current_version)
        result = RollbackResult(alias=config.alias, withdrawn=current_uri, restored=restored_uri, reason=config.reason)
        alias.record_decision(current_version, "rollback", result.model_dump_json())
    return result


def _decide_promotion(
    config: PromoteConfig, alias: ModelAlias, candidate_version: str, current_version: str | None
) -> PromoteResult:
    """Evaluate both versions on the same images. This changes nothing in MLflow."""
    uris = {version: alias.get_version_uri(version) for version in (candidate_version, current_version) if version}
    evaluator = Evaluator(config, {uri: read_model_file(uri, config) for uri in uris.values()})
    metrics = {version: evaluator.evaluate_model(uri).metrics for version, uri in uris.items()}
    candidate_score = metrics[candidate_version].by_name[config.metric]
    baseline_score, lost_classes = None, {}
    if current_version:
        baseline_score = metrics[current_version].by_name[config.metric]
        lost_classes = _find_lost_classes(
            metrics[candidate_version], metrics[current_version], evaluator.classes, config
        )
    is_within_margin = baseline_score is None or candidate_score >= baseline_score - config.margin

    if baseline_score is None:
        baseline_description = "no version held the alias"
    elif current_version == candidate_version:
        baseline_description = "it held the alias already"
    else:
        baseline_description = (
            f"version {current_version} has {baseline_score:.4f}, and the margin is {config.margin:g}"
        )
    images = format_image_count(len(evaluator.split), config.split, evaluator.excluded_image_count)
    explanation = (
        f"On {images}, version {candidate_version} has {config.metric} {candidate_score:.4f}; {baseline_description}."
    )
    if lost_classes:
        class_decreases = format_classes([f"{name} (by {decrease:.4f})" for name, decrease in lost_classes.items()])
        explanation += f" It loses more than --class-margin {config.class_margin:g} on {class_decreases}."
    return PromoteResult(
        promoted=is_within_margin and not lost_classes,
        alias=config.alias,
        candidate=uris[candidate_version],
        holder=uris[current_version] if current_version else None,
        metric=config.metric,
        margin=config.margin,
        class_margin=config.class_margin,
        candidate_score=candidate_score,
        holder_score=baseline_score,
        lost_classes=lost_classes,
        dataset_fingerprint=evaluator.manifest.fingerprint,
        split=config.split,
        images=len(evaluator.split),
        left_out=evaluator.excluded_image_count,
        why=explanation,
        reason=config.reason,
    )


def _find_lost_classes(
    candidate: EvaluationMetrics, baseline: EvaluationMetrics, classes: list[str], config: PromoteConfig
) -> dict[str, float]:
    """Return the value of `PromoteResult.lost_classes`."""
    decreases = {
        classes[label]: baseline.get_class_metrics(label)[config.metric]
        - candidate.get_class_metrics(label)[config.metric]
        for label in baseline.coco.class_ap
    }
    lost_classes = [name for name, decrease in decreases.items() if decrease > config.class_margin]
    return {name: decreases[name] for name in sorted(lost_classes, key=lambda name: -decreases[name])}
