"""The training loop in this process, without Ray."""

import dataclasses
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from pipelines.config.training import PretrainConfig, TrainConfig
from pipelines.data.preparation.cache import prepare_classification_dataset, prepare_dataset
from pipelines.training.batches import generate_training_batches
from pipelines.training.context import WorkerContext
from pipelines.training.events import Notice, StepCompleted
from pipelines.training.initial_weights import load_initial_weights
from pipelines.training.job import build_classifier_job, build_detector_job
from pipelines.training.loop import TrainingLoop
from pipelines.training.reporting import EventReporter
from pipelines.training.state import (
    BEST_CHECKPOINT_PATH,
    LAST_CHECKPOINT_PATH,
    MODEL_PATH,
    PREVIOUS_CHECKPOINT_PATH,
    read_outcome,
)
from yolo_core.errors import UserError
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network
from yolo_core.training_images import TrainingImages

CPU_CONTEXT = WorkerContext(device=torch.device("cpu"))
YOLOV1_SETTINGS = {"arch": "yolov1", "image_size": 128, "width": 0.03}  # the only network with dropout


def make_job(settings, run_name="run", **changes):
    config, initial_weights = load_initial_weights(TrainConfig(**settings | changes))
    return build_detector_job(config, prepare_dataset(config), f"{config.storage}/{run_name}", initial_weights)


def make_loop(job, **callbacks):
    return TrainingLoop(job, dataclasses.replace(CPU_CONTEXT, **callbacks))


def read_run_file(job, relative_path=LAST_CHECKPOINT_PATH):
    return ModelFile.from_path(f"{job.run_directory}/{relative_path}")


def train_until_crash(job, step, **callbacks):
    """Raise an exception in the loop when `step` steps are complete, and return the last checkpoint."""

    def crash_at_step(event):
        if event == StepCompleted(step):
            loop.checkpoints.wait_for_writes()
            raise InterruptedError

    loop = make_loop(job, send_event=crash_at_step, **callbacks)
    with pytest.raises(InterruptedError):
        loop.run()
    return read_run_file(job)


@pytest.mark.parametrize("changes", [{}, YOLOV1_SETTINGS], ids=["yolov3-tiny", "yolov1"])
def test_loop_resumed_before_and_after_unfreezing_gives_identical_tensors(fast_train_settings, changes):
    settings = fast_train_settings | changes | {"checkpoint_minutes": 1e-9, "freeze_epochs": 1}
    baseline_job, resumed_job = make_job(settings, "baseline"), make_job(settings, "resumed")
    make_loop(baseline_job).run()
    first, frozen, unfrozen = (train_until_crash(resumed_job, step) for step in (3, 11, 22))
    make_loop(resumed_job).run()

    assert [checkpoint.progress["step"] for checkpoint in (first, frozen, unfrozen)] == [1, 10, 20]
    backbone_keys = [key for key in first.training_state if key.startswith("network/backbone.")]
    assert backbone_keys
    for key in backbone_keys:
        assert torch.equal(frozen.training_state[key], first.training_state[key])
        assert not torch.equal(unfrozen.training_state[key], first.training_state[key])
    actual, expected = read_run_file(resumed_job), read_run_file(baseline_job)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    torch.testing.assert_close(actual.training_state, expected.training_state, rtol=0, atol=0)


def test_loop_with_checkpoint_of_newer_version_raises_user_error(fast_train_settings):
    job = make_job(fast_train_settings, checkpoint_minutes=1e-9)
    checkpoint = train_until_crash(job, 2)
    newer_checkpoint = dataclasses.replace(checkpoint, progress=checkpoint.progress | {"format_version": 3})
    newer_checkpoint.write_file(f"{job.run_directory}/{LAST_CHECKPOINT_PATH}")

    with pytest.raises(UserError, match=r"last\.safetensors.*newer yolo-ray"):
        make_loop(job)


def test_training_batches_in_plain_epochs_have_no_mosaic_or_mixup(fast_train_settings):
    job = make_job(fast_train_settings, mosaic=1, mixup=1, plain_epochs=1)
    batches = list(generate_training_batches(job, CPU_CONTEXT, first_step=0, coarse_padding=False))

    has_mosaic = [bool((batch.augmentation.mosaic_center < batch.padded_images.shape[1]).all()) for batch in batches]
    has_mixup = [len(batch.augmentation.mixup_weight) > 0 for batch in batches]
    assert has_mosaic == has_mixup == [True] * 12 + [False] * 11


def test_loop_after_preemption_notice_saves_checkpoint(fast_train_settings):
    notices = iter([False, True])  # after steps 1 and 10
    checkpoint = train_until_crash(make_job(fast_train_settings), 11, is_preempted=lambda: next(notices))
    assert checkpoint.progress["step"] == 10


def test_loop_when_pruned_stops_and_writes_outcome(fast_train_settings):
    job = make_job(fast_train_settings)
    outcome = make_loop(job, is_pruned=lambda: True).run()
    assert (outcome.status, outcome.progress.step) == ("pruned", 1)
    assert read_outcome(job.run_directory) == outcome


def test_loop_saves_complete_best_checkpoint_and_its_model(fast_train_settings):
    job = make_job(fast_train_settings, epochs=3)
    history = make_loop(job).run().progress.history
    best_checkpoint, model = read_run_file(job, BEST_CHECKPOINT_PATH), read_run_file(job, MODEL_PATH)

    aps = [record.metrics["val/coco_ap"] for record in history if "epoch" in record.metrics]
    assert len(aps) == 3
    assert model.spec.metrics["ap"] == max(aps)
    assert model.spec == best_checkpoint.spec
    assert model.spec.dataset_fingerprint == job.dataset.manifest.fingerprint
    assert len(model.spec.anchors) == 6
    for model_file in (model, best_checkpoint):
        assert set(model_file.training_images.content_hashes) == set(job.dataset.load_split("train").content_hashes)
    torch.testing.assert_close(model.weights, best_checkpoint.weights, rtol=0, atol=0)
    assert best_checkpoint.progress["config"] == job.config.to_redacted_dict()
    key_prefixes = {key.split("/")[0] for key in best_checkpoint.training_state}
    assert key_prefixes == {"network", "step", "exp_avg", "exp_avg_sq", "momentum_buffer", "loss_scale"}


def test_loop_when_diverging_fails_and_keeps_earlier_checkpoint(fast_train_settings):
    job = make_job(fast_train_settings, epochs=5)

    def corrupt_weights(event):
        if event == StepCompleted(14):
            loop.trainer.network.backbone.late.conv.weight.data.fill_(1e38)

    loop = make_loop(job, send_event=corrupt_weights)
    outcome = loop.run()
    assert (outcome.status, outcome.progress.step) == ("failed", 20)
    assert "diverged" in outcome.reason
    assert read_run_file(job).progress["step"] == 12


def skip_step(loop, skipped_step):
    """Make the gradient of the step numbered `skipped_step`, from 1, overflow as it does in fp16."""
    train_step, scale = loop.trainer.train_step, loop.trainer.loss_scaler.scale

    def train_step_with_overflow(step, *arguments):
        scale.fill_(torch.inf if step + 1 == skipped_step else 1)
        loss_terms = train_step(step, *arguments)
        scale.fill_(1)
        return loss_terms

    loop.trainer.train_step = train_step_with_overflow


def test_loop_with_skipped_step_before_validation_saves_the_model(fast_train_settings):
    job = make_job(fast_train_settings, epochs=1)
    skip_step(loop := make_loop(job), 12)
    outcome = loop.run()

    assert loop.trainer.was_last_step_skipped()
    assert outcome.status == "finished"
    assert read_run_file(job, MODEL_PATH).spec.metrics == outcome.progress.best


def test_loop_with_skipped_step_before_preemption_notice_saves_checkpoint(fast_train_settings):
    job = make_job(fast_train_settings, epochs=1)
    previous_path = Path(job.run_directory, PREVIOUS_CHECKPOINT_PATH)
    saved_steps = []

    def record_saved_steps(event):
        if isinstance(event, StepCompleted):
            loop.checkpoints.wait_for_writes()
        if event == StepCompleted(11):
            saved_steps.extend(
                file.progress["step"] for file in (ModelFile.from_path(previous_path), read_run_file(job))
            )

    skip_step(loop := make_loop(job, is_preempted=lambda: True, send_event=record_saved_steps), 10)
    loop.run()

    assert saved_steps == [1, 10]
    assert not previous_path.exists()


@pytest.mark.parametrize("weight", [1e30, torch.nan], ids=["finite", "NaN"])
def test_loop_diverging_just_before_a_save_keeps_last_good_checkpoint(fast_train_settings, weight):
    job = make_job(fast_train_settings, checkpoint_minutes=1e-9)

    def corrupt_weights(event):
        if event == StepCompleted(11):
            loop.checkpoints.wait_for_writes()
            for parameter in loop.trainer.network.backbone.parameters():
                parameter.data.fill_(weight)

    loop = make_loop(job, send_event=corrupt_weights)
    assert "diverged" in loop.run().reason
    assert read_run_file(job).progress["step"] == 10


def test_epoch_line_shows_mean_loss_of_all_steps_also_after_resuming(fast_train_settings, capfd):
    job = make_job(fast_train_settings, checkpoint_minutes=1e-9)
    train_until_crash(job, 11)
    reporter = EventReporter(mock.Mock(), job.plan.epochs, mock.Mock())
    history = make_loop(job, send_event=lambda event: reporter("run", event)).run().progress.history

    interval_losses = {
        record.step: record.metrics["loss/total"] for record in history if "loss/total" in record.metrics
    }
    step_losses = np.repeat(list(interval_losses.values()), np.diff([0, *interval_losses]))
    epoch_lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("epoch")]
    for line, losses in zip(epoch_lines, np.split(step_losses, [12]), strict=True):
        assert f"loss {losses.mean():.3f} " in line


@pytest.mark.parametrize(
    ("damaged_paths", "damage", "expected_step", "expected_notice"),
    [
        ([LAST_CHECKPOINT_PATH], lambda path: os.truncate(path, 100_000), 12, "is damaged; resuming from"),
        ([LAST_CHECKPOINT_PATH, MODEL_PATH], os.remove, 12, "is missing; resuming from"),
        ([LAST_CHECKPOINT_PATH, BEST_CHECKPOINT_PATH], lambda path: os.truncate(path, 0), 0, "restarts at step 0"),
    ],
    ids=["truncated", "deleted", "no checkpoint"],
)
def test_loop_without_last_checkpoint_resumes_and_keeps_better_model(
    fast_train_settings, damaged_paths, damage, expected_step, expected_notice
):
    job = make_job(fast_train_settings)
    train_until_crash(job, 13)
    for relative_path in (MODEL_PATH, BEST_CHECKPOINT_PATH):
        model_file = read_run_file(job, relative_path)
        perfect_spec = model_file.spec.model_copy(update={"metrics": {"ap": 1.0}})
        dataclasses.replace(model_file, spec=perfect_spec).write_file(f"{job.run_directory}/{relative_path}")
    for relative_path in damaged_paths:
        damage(f"{job.run_directory}/{relative_path}")

    events = []
    loop = make_loop(job, send_event=events.append)

    assert loop.state.step == expected_step
    assert isinstance(events[0], Notice)
    assert expected_notice in events[0].message
    assert loop.run().progress.best == {"ap": 1.0}
    torch.testing.assert_close(read_run_file(job, MODEL_PATH).weights, model_file.weights, rtol=0, atol=0)


def test_loop_with_only_its_final_checkpoint_writes_a_model(fast_train_settings):
    job = make_job(fast_train_settings, epochs=1)
    expected = make_loop(job).run().progress.best
    for relative_path in (MODEL_PATH, BEST_CHECKPOINT_PATH):
        Path(job.run_directory, relative_path).unlink()

    assert make_loop(job).run().progress.best == read_run_file(job, MODEL_PATH).spec.metrics == expected


def test_loop_records_training_images_of_initial_weights(fast_train_settings, tmp_path):
    spec = make_job(fast_train_settings).spec
    source = ModelFile(spec, build_network(spec).state_dict(), training_images=TrainingImages(np.array([7]), ("old",)))
    source.write_file(tmp_path / "source.safetensors")
    job = make_job(fast_train_settings, weights=tmp_path / "source.safetensors", checkpoint_minutes=1e-9)

    training_images = train_until_crash(job, 2).training_images

    assert set(training_images.content_hashes) == {7, *job.dataset.load_split("train").content_hashes}
    assert training_images.dataset_fingerprints == ("old",)


def test_loop_with_classifier_reports_top1_and_top5_of_saved_model(tmp_path):
    """The images are noise in 8 classes, so both accuracies are near chance and neither is 1."""
    rng = np.random.default_rng(0)
    class_count = 8
    labels = np.arange(4 * class_count) % class_count
    images = {split: rng.integers(256, size=(len(labels), 32, 32, 3), dtype=np.uint8) for split in ("train", "val")}
    for split, split_images in images.items():
        for index, (image, label) in enumerate(zip(split_images, labels, strict=True)):
            path = tmp_path / f"data/{split}/{label}/{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    network_settings = {"arch": "darknet19", "width": 0.05, "image_size": 32, "precision": "fp32"}
    config = PretrainConfig(data=tmp_path / "data", storage=tmp_path, epochs=1, batch_size=16, **network_settings)
    job = build_classifier_job(config, prepare_classification_dataset(config), f"{tmp_path}/run")

    metrics = make_loop(job).run().progress.best

    (logits,) = read_run_file(job, MODEL_PATH).build_network()(torch.tensor(images["val"]).permute(0, 3, 1, 2) / 255)
    is_correct = logits.argsort(descending=True).numpy() == labels[:, None]
    assert metrics == {"top1": is_correct[:, :1].sum(1).mean(), "top5": is_correct[:, :5].sum(1).mean()}
    assert metrics["top1"] < metrics["top5"] < 1


def test_initial_weights_from_model_imply_its_network_and_keep_its_accuracy(fast_train_settings):
    source_job = make_job(fast_train_settings, "source", epochs=8)
    source_ap50 = make_loop(source_job).run().progress.best["ap50"]
    settings = {name: value for name, value in fast_train_settings.items() if name not in ("arch", "width")}
    job = make_job(settings, weights=f"{source_job.run_directory}/model", epochs=1, learning_rate=1e-6)

    assert (job.spec.arch, job.spec.width, job.spec.anchors) == ("yolov3-tiny", 0.125, source_job.spec.anchors)
    assert make_loop(job).run().progress.best["ap50"] > 0.7 * source_ap50 > 0.1


def test_initial_weights_from_timm_train_and_load_without_the_hub(fast_train_settings, monkeypatch):
    timm, hub = pytest.importorskip("timm"), pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"):
        pytest.skip("timm/resnet18.a1_in1k has not been downloaded")
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True)
    job = make_job(fast_train_settings, backbone="resnet18.a1_in1k", epochs=1, freeze_epochs=1)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", None)  # any further download fails

    make_loop(job).run()

    backbone = read_run_file(job, MODEL_PATH).build_network().backbone
    assert torch.equal(backbone.body.layer4[1].conv2.weight, reference.layer4[1].conv2.weight)
    assert backbone.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
