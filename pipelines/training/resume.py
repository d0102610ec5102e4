"""Finding the checkpoint from which a run resumes, although files of its directory may be damaged or missing."""

import shutil
from pathlib import Path
from typing import NamedTuple

import safetensors

from pipelines.storage import filesystem
from pipelines.training.state import (
    BEST_CHECKPOINT_PATH,
    LAST_CHECKPOINT_PATH,
    MODEL_PATH,
    PREVIOUS_CHECKPOINT_PATH,
    CheckpointProgress,
    TrainingState,
)
from yolo_core.errors import UserError
from yolo_core.model_file import ModelFile


class ResumePoint(NamedTuple):
    checkpoint: ModelFile | None
    state: TrainingState
    """Its `best` describes the stored model, which may be newer than `checkpoint`."""
    notice: str = ""
    """For the user, if the last checkpoint was lost."""


def find_resume_point(run_directory: str) -> ResumePoint:
    """Return the newest intact checkpoint. Also restores a lost model from the best checkpoint."""
    _remove_partial_files(run_directory)
    last_path = f"{run_directory}/{LAST_CHECKPOINT_PATH}"
    candidates = _read_checkpoints(last_path) or _read_checkpoints(
        f"{run_directory}/{PREVIOUS_CHECKPOINT_PATH}", f"{run_directory}/{BEST_CHECKPOINT_PATH}"
    )
    path = max(candidates, key=lambda path: candidates[path].state.step, default="")
    checkpoint, state, _ = candidates.get(path, ResumePoint(None, TrainingState()))

    model = _read_or_restore_model(run_directory)
    state.best = dict(model.spec.metrics) if model else {}

    last_exists = filesystem.path_exists(last_path)
    if path == last_path or not (last_exists or checkpoint or model):
        return ResumePoint(checkpoint, state)
    problem = "is damaged" if last_exists else "is missing"
    action = f"resuming from {path}" if checkpoint else "no other checkpoint is intact, so training restarts at step 0"
    return ResumePoint(checkpoint, state, f"{last_path} {problem}; {action}. Only a better model replaces the best one")


def _read_checkpoints(*paths: str) -> dict[str, ResumePoint]:
    """Return the intact ones by path."""
    return {
        path: ResumePoint(checkpoint, CheckpointProgress.from_stored(checkpoint.progress, path).to_training_state())
        for path in paths
        if (checkpoint := _read_if_intact(path))
    }


def _read_or_restore_model(run_directory: str) -> ModelFile | None:
    model_path = f"{run_directory}/{MODEL_PATH}"
    model = _read_if_intact(model_path)
    if not model and (best_checkpoint := _read_if_intact(f"{run_directory}/{BEST_CHECKPOINT_PATH}")):
        model = best_checkpoint.without_training_state()
        filesystem.write_bytes(model_path, model.to_bytes())
    return model


def _read_if_intact(path: str) -> ModelFile | None:
    """Return None for a missing or damaged file. An intact one that cannot be used, as of a newer release, raises."""
    if not filesystem.path_exists(path):
        return None
    data = filesystem.read_bytes(path)
    try:
        return ModelFile.from_bytes(data, path)
    except UserError:
        try:
            safetensors.deserialize(data)
        except safetensors.SafetensorError:
            return None
        raise


def _remove_partial_files(run_directory: str) -> None:
    """Remove what a killed writer left in a local run directory. On S3, an incomplete upload creates no object."""
    for directory in Path(run_directory).glob(f"*/{filesystem.PARTIAL_PREFIX}*"):
        shutil.rmtree(directory)
