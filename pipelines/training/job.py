"""The description of a run that the driver sends to the workers. It does not import torch."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from pipelines.config.training import BaseTrainingConfig, PretrainConfig, TrainConfig
from pipelines.data.dataset import PreparedDataset
from pipelines.storage import filesystem
from pipelines.training.state import INITIAL_WEIGHTS_PATH
from pipelines.version import get_code_version
from yolo_core.anchors import select_anchors
from yolo_core.images import SixteenBitRule
from yolo_core.spec import ModelSpec
from yolo_core.training.plan import TrainingPlan
from yolo_core.training.schedule import OptimizerSchedule
from yolo_core.training_images import TrainingImages

if TYPE_CHECKING:
    from pipelines.training.pretrained import InitialWeights


@dataclass(frozen=True)
class TrainingJob:
    run_directory: str
    config: BaseTrainingConfig
    dataset: PreparedDataset
    spec: ModelSpec
    plan: TrainingPlan
    pretrained_part: Literal["backbone", "network"] | None = None
    """Which of the weights at `INITIAL_WEIGHTS_PATH` are pretrained. None if the run starts from random weights."""
    frozen_steps: int = 0
    """The number of initial steps in which the backbone is frozen."""
    pretrained_images: TrainingImages = field(default_factory=TrainingImages)
    """The images that the model of `--weights` was trained on."""

    @property
    def schedule(self) -> OptimizerSchedule:
        return OptimizerSchedule.from_settings(self.config, self.plan.total_steps)

    @property
    def objective(self) -> str:
        """The validation metric that selects the best model."""
        return "top1" if self.spec.is_classifier else "ap"

    def should_validate(self, epoch: int) -> bool:
        """Whether to validate after `epoch`, counted from 1."""
        return epoch % self.config.validate_every == 0 or epoch == self.plan.epochs


def build_detector_job(
    config: TrainConfig,
    dataset: PreparedDataset,
    run_directory: str,
    initial_weights: "InitialWeights | None" = None,
    sixteen_bit_rule: SixteenBitRule = "stretch",
) -> TrainingJob:
    """Also writes `initial_weights` to `run_directory`, so that the workers need neither MLflow nor the timm hub."""
    spec = ModelSpec(
        **config.model_dump(include={"arch", "recipe", "image_size", "width", "backbone"}),
        classes=dataset.manifest.classes,
        anchors=config.anchors or _select_anchors(config, dataset, initial_weights),
        sixteen_bit_rule=sixteen_bit_rule,
        box_voting=config.training_recipe.uses_box_voting,
        category_ids=dataset.manifest.category_ids,
        dataset_fingerprint=dataset.manifest.fingerprint,
        code_version=get_code_version(),
    )
    initial_weights_path = f"{run_directory}/{INITIAL_WEIGHTS_PATH}"
    if initial_weights and not filesystem.path_exists(initial_weights_path):
        filesystem.write_bytes(initial_weights_path, initial_weights.adapt_to_spec(spec, config.seed).to_bytes())

    plan = build_plan(config, dataset)
    pretrained_part = initial_weights.pretrained_part if initial_weights else None
    frozen_steps = plan.epochs_to_steps(config.freeze_epochs)
    pretrained_images = initial_weights.source.training_images if initial_weights else TrainingImages()
    return TrainingJob(run_directory, config, dataset, spec, plan, pretrained_part, frozen_steps, pretrained_images)


def build_classifier_job(
    config: PretrainConfig, dataset: PreparedDataset, run_directory: str, sixteen_bit_rule: SixteenBitRule = "stretch"
) -> TrainingJob:
    spec = ModelSpec(
        **config.model_dump(include={"arch", "image_size", "width"}),
        classes=dataset.manifest.classes,
        sixteen_bit_rule=sixteen_bit_rule,
        dataset_fingerprint=dataset.manifest.fingerprint,
        code_version=get_code_version(),
    )
    plan = dataclasses.replace(build_plan(config, dataset), final_size=config.final_size)
    return TrainingJob(run_directory, config, dataset, spec, plan)


def build_plan(config: TrainConfig | PretrainConfig, dataset: PreparedDataset) -> TrainingPlan:
    return TrainingPlan.from_settings(config, dataset.manifest.splits["train"].images, config.image_size)


def get_effective_settings(config: BaseTrainingConfig, plan: TrainingPlan) -> dict[str, Any]:
    """Return the redacted settings, with the defaults that depend on the dataset and the run length resolved."""
    plan_settings = {
        "batch_size": plan.global_batch_size,
        "final_epochs": plan.final_epochs,
        "plain_epochs": plan.plain_epochs,
    }
    schedule = OptimizerSchedule.from_settings(config, plan.total_steps)
    return config.to_redacted_dict() | plan_settings | dataclasses.asdict(schedule)


def _select_anchors(
    config: TrainConfig, dataset: PreparedDataset, initial_weights: "InitialWeights | None"
) -> list[tuple[float, float]]:
    """Keep the pretrained or default anchors, unless clustering the dataset's box sizes gives clearly better ones."""
    if not config.architecture.has_anchors:
        return []
    pretrained_anchors = initial_weights.anchors if initial_weights else []
    baseline_anchors = np.array(pretrained_anchors or config.architecture.default_anchors, float)
    box_sizes = dataset.load_split("train").get_box_sizes(config.image_size)
    return select_anchors(box_sizes, baseline_anchors).tolist()
