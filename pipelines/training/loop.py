"""The training loop of one rank. It does not depend on Ray Train, so it also runs in a plain process."""

import math
import time

import torch
from torch import nn

from pipelines.data.dataset import Split
from pipelines.evaluation.validation import ValidationResult, Validator
from pipelines.storage import filesystem
from pipelines.training.batches import TrainingBatch, generate_training_batches
from pipelines.training.checkpoints import CheckpointManager
from pipelines.training.context import WorkerContext
from pipelines.training.events import ImageArtifact, Notice, StepCompleted, TrainingStarted
from pipelines.training.job import TrainingJob
from pipelines.training.metrics import MetricsAccumulator, build_validation_metrics, end_epoch
from pipelines.training.state import INITIAL_WEIGHTS_PATH, MetricsRecord, RunOutcome, write_outcome
from pipelines.training.visualization import visualize_batch, visualize_detections
from yolo_core import devices
from yolo_core.losses import build_loss
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network
from yolo_core.spec import ModelSpec
from yolo_core.training.trainer import Trainer
from yolo_core.training_images import TrainingImages

LOG_INTERVAL_STEPS = 10
_MAX_TRAINING_RECORDS = 2000  # every checkpoint contains the history, so a long run keeps a subsample


class TrainingLoop:
    """Trains `job` from its last checkpoint, if it has one. All ranks construct and run the loop together."""

    def __init__(self, job: TrainingJob, context: WorkerContext) -> None:
        self.job = job
        self.context = context
        self.val_split = job.dataset.load_split("val")
        initial_weights = _read_initial_weights(job)
        self.trainer = _build_trainer(job, initial_weights, context.device)
        self.validator = _build_validator(job, context, self.val_split)
        self.checkpoints = CheckpointManager(job, _collect_training_images(job, initial_weights))
        self.state = self.checkpoints.restore_checkpoint(self.trainer, context)
        self.metrics = MetricsAccumulator(self.trainer.loss.term_names, job.plan.global_batch_size, context.device)
        self._trainer_description = self.trainer.description

    def run(self) -> RunOutcome:
        """Train until the plan ends or the run diverges or is pruned, and write the outcome."""
        context = self.context
        description = f"{context.world_size} × {context.device.type}, {self._trainer_description}"
        context.send_event(TrainingStarted(self.state.step, description))
        for record in self.state.history:  # a previous driver may have exited before MLflow received them
            context.send_event(record)

        outcome = self._run_steps()
        self.checkpoints.wait_for_writes()
        if context.rank == 0:
            if outcome.status == "failed":
                self.checkpoints.revert_to_previous_checkpoint()
            write_outcome(self.job.run_directory, outcome)
        return outcome

    def _run_steps(self) -> RunOutcome:
        job, plan, context, trainer, state = self.job, self.job.plan, self.context, self.trainer, self.state
        first_step = state.step
        if first_step == plan.total_steps and not state.best:  # only the last checkpoint survived
            self._run_validation(plan.epochs, epoch_metrics={})
        batches = generate_training_batches(job, context, first_step, coarse_padding=trainer.options.cuda_graphs)
        batches = self.metrics.measure_data_wait(devices.prefetch_to_device(batches, context.device))

        for step, batch in enumerate(batches, start=first_step):
            torch.manual_seed(plan.create_rng(step, context.rank).integers(2**63))  # for dropout
            trainer.freeze_backbone(step < job.frozen_steps)
            loss_terms = trainer.train_step(step, batch.padded_images, batch.targets, batch.augmentation)
            self.metrics.add_loss_terms(loss_terms)
            state.step = step + 1
            context.send_event(StepCompleted(state.step))

            # The rest synchronizes with the device, so most steps skip it.
            completed_epochs = range(plan.steps_to_epochs(step) + 1, plan.steps_to_epochs(step + 1) + 1)
            if not (completed_epochs or step == first_step or state.step % LOG_INTERVAL_STEPS == 0):
                continue

            self._log_training_metrics(step, batch, is_timed=step > first_step)  # the first step includes start-up
            self._report_description_change()
            if trainer.has_diverged():
                return self._build_diverged_outcome()
            if state.step < plan.total_steps and context.is_pruned():
                return RunOutcome(status="pruned", progress=state)
            if step == 0 and context.rank == 0:
                self._log_image(visualize_batch(batch, job.spec.classes))

            epoch_metrics = end_epoch(state) if completed_epochs else {}
            if any(job.should_validate(epoch) for epoch in completed_epochs):
                self._run_validation(completed_epochs[-1], epoch_metrics)  # also saves a checkpoint
            elif (context.is_preempted() or completed_epochs or self.checkpoints.is_save_due()) and self._can_save():
                self.checkpoints.save_checkpoint(trainer, state, job.spec)

        # Without a best model, the weights were not finite at any validation.
        return RunOutcome(status="finished", progress=state) if state.best else self._build_diverged_outcome()

    def _run_validation(self, epoch: int, epoch_metrics: dict[str, float]) -> None:
        """Validate the EMA weights on all ranks. Rank 0 logs the result and saves a checkpoint."""
        job, state = self.job, self.state
        start_time = time.perf_counter()
        self.trainer.ema.broadcast_statistics()
        image_size = job.plan.get_final_stage_size(state.step - 1) or job.spec.image_size
        spec = job.spec.model_copy(update={"image_size": image_size})
        if result := self.validator.validate(self.trainer.ema.network, spec):
            timing = {"epoch": epoch, "speed/validation_seconds": time.perf_counter() - start_time}
            self._log_metrics(build_validation_metrics(result, spec.classes) | timing | epoch_metrics)
            self._save_validated_model(result, spec)
        self.context.report_metrics({"epoch": epoch, job.objective: state.best.get(job.objective, 0)})
        self.metrics.reset_timers()

    def _save_validated_model(self, result: ValidationResult, spec: ModelSpec) -> None:
        objective = self.job.objective
        score, best_score = result.metrics[objective], self.state.best.get(objective, -math.inf)
        is_best = score > best_score or (score == best_score and not self.trainer.was_last_step_skipped())
        if self._can_save():
            if is_best:
                self.state.best = result.metrics
            spec = spec.model_copy(update={"metrics": result.metrics, "score_threshold": result.score_threshold})
            self.checkpoints.save_checkpoint(self.trainer, self.state, spec, is_best=is_best)
        if is_best and result.detections:
            self._log_image(visualize_detections(result, self.val_split, spec))

    def _can_save(self) -> bool:
        """Only rank 0 saves. A skipped step changes no weight, but non-finite weights may have caused it."""
        return self.context.rank == 0 and (not self.trainer.was_last_step_skipped() or self.trainer.has_finite_state())

    def _log_training_metrics(self, step: int, batch: TrainingBatch, *, is_timed: bool) -> None:
        plan, history = self.job.plan, self.state.history
        metrics = self.metrics.reduce_metrics(self.state, batch.image_indices, is_timed=is_timed)
        metrics["learning_rate"] = self.trainer.schedule.get_learning_rate(step)
        metrics["image_size"] = plan.get_image_size(step)
        min_interval_steps = plan.total_steps / _MAX_TRAINING_RECORDS
        if not history or self.state.step - history[-1].step >= min_interval_steps:
            self._log_metrics(metrics)

    def _log_metrics(self, metrics: dict[str, float]) -> None:
        record = MetricsRecord(step=self.state.step, metrics=metrics)
        self.state.history.append(record)
        self.context.send_event(record)

    def _log_image(self, artifact: ImageArtifact) -> None:
        self.checkpoints.write_file(artifact.path, artifact.jpeg)
        self.context.send_event(artifact)

    def _report_description_change(self) -> None:
        """The description changes when the trainer stops capturing CUDA graphs for lack of memory."""
        if self.trainer.description != self._trainer_description:
            self._trainer_description = self.trainer.description
            self.context.send_event(Notice(f"continuing with {self._trainer_description}"))

    def _build_diverged_outcome(self) -> RunOutcome:
        reason = (
            f"training diverged by step {self.state.step}; try a lower --learning-rate. "
            f"Any earlier checkpoint is kept in {self.job.run_directory}/checkpoints"
        )
        return RunOutcome(status="failed", progress=self.state, reason=reason)


def _read_initial_weights(job: TrainingJob) -> ModelFile | None:
    path = f"{job.run_directory}/{INITIAL_WEIGHTS_PATH}"
    return ModelFile.from_bytes(filesystem.read_bytes(path), path) if job.pretrained_part else None


def _collect_training_images(job: TrainingJob, initial_weights: ModelFile | None) -> TrainingImages:
    """`initial_weights` has a record of its own, because `--weights` may be an alias that has moved since."""
    training_images = job.dataset.get_training_images() | job.pretrained_images
    return training_images | initial_weights.training_images if initial_weights else training_images


def _build_trainer(job: TrainingJob, initial_weights: ModelFile | None, device: torch.device) -> Trainer:
    config = job.config
    torch.manual_seed(config.seed)
    network = initial_weights.build_network() if initial_weights else build_network(job.spec)
    if config.sync_batch_norm:
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
    pretrained_module = {"network": network, "backbone": network.backbone, None: None}[job.pretrained_part]
    loss = build_loss(job.spec, config)
    return Trainer(network, loss, job.schedule, config, job.plan.global_batch_size, device, pretrained_module)


def _build_validator(job: TrainingJob, context: WorkerContext, split: Split) -> Validator:
    config = job.config
    batch_size = config.max_device_batch or math.ceil(job.plan.global_batch_size / context.world_size)
    return Validator(
        split, context.load_batches, batch_size, context.device, config.precision, cuda_graphs=config.cuda_graphs
    )
