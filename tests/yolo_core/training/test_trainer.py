import copy

import numpy as np
import pytest
import torch
from torch import distributed

from tests.support.models import BOXES, SPEC, compute_gradient, make_batch, make_spec, make_trainer
from yolo_core.datasets import synthetic
from yolo_core.detector import Detector
from yolo_core.losses.targets import Targets
from yolo_core.metrics.coco import evaluate_coco
from yolo_core.model_file import ModelFile


def _run_rank(rank, directory):
    distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    shard = [slice(0, 3), slice(3, 5)][rank]  # unequal, and the second has no box
    trainer = make_trainer(max_device_batch=2)
    results = {"gradient": compute_gradient(trainer, shard)}
    trainer.network.train()
    images, targets = make_batch(shard)
    before = copy.deepcopy(trainer.state_dict())
    trainer.train_step(0, images * (torch.nan if rank else 1), targets)
    results["unchanged"] = all(
        torch.equal(tensor, trainer.state_dict()[name]) for name, tensor in select_floats(before).items()
    )
    torch.save(results, f"{directory}/{rank}.pt")


def select_floats(state):
    return {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}


def test_two_ranks_have_the_single_process_gradient_and_skip_a_non_finite_step_together(tmp_path):
    torch.multiprocessing.spawn(_run_rank, (tmp_path,), nprocs=2)
    for rank in (0, 1):
        results = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(results["gradient"], compute_gradient(make_trainer()), rtol=1e-4, atol=1e-6)
        assert results["unchanged"]


def test_accumulated_gradient_equals_the_full_batch_gradient():
    torch.testing.assert_close(
        compute_gradient(make_trainer(max_device_batch=2)), compute_gradient(make_trainer()), rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_step_in_16_bits_approximates_the_fp32_step(precision):
    momenta = []
    for trainer in (make_trainer(optimizer="sgd", precision=precision), make_trainer(optimizer="sgd")):
        trainer.network.eval()
        trainer.train_step(0, *make_batch())
        momenta.append(torch.cat([state["momentum_buffer"].flatten() for state in trainer.optimizer.state.values()]))
    assert (momenta[0] - momenta[1]).norm() < 0.05 * momenta[1].norm()


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "nesterov"])
def test_non_finite_steps_change_nothing_and_count_towards_divergence(optimizer):
    skipping, reference = make_trainer(optimizer=optimizer), make_trainer(optimizer=optimizer)
    images, targets = make_batch()
    skipping.train_step(0, images * torch.inf, targets)
    assert not skipping.has_diverged()
    for trainer in (skipping, reference):
        trainer.train_step(1, images, targets)
    torch.testing.assert_close(
        select_floats(skipping.state_dict()), select_floats(reference.state_dict()), rtol=0, atol=0
    )
    for step in range(5):
        skipping.train_step(step, images * torch.inf, targets)
    assert skipping.has_diverged()


def test_frozen_backbone_keeps_its_weights_and_statistics():
    trainer = make_trainer()
    for frozen in (True, False):
        before = copy.deepcopy(trainer.network.state_dict())
        trainer.freeze_backbone(frozen)
        trainer.train_step(1, *make_batch())
        changed_names = {
            name for name, tensor in trainer.network.state_dict().items() if not torch.equal(tensor, before[name])
        }
        assert changed_names == {name for name in before if not (frozen and name.startswith("backbone."))}


@pytest.mark.gpu
def test_gpu_gradient_equals_the_cpu_gradient_and_a_step_never_synchronizes():
    trainer, (images, targets) = make_trainer(device="cuda"), make_batch()
    images, targets = images.cuda(), Targets(*(part.cuda() for part in targets))
    actual, expected = compute_gradient(trainer).cpu(), compute_gradient(make_trainer())
    assert (actual - expected).norm() < 0.01 * expected.norm()
    trainer = make_trainer(device="cuda")
    trainer.train_step(0, images, targets)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train_step(1, images, targets)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_checkpoint_restores_training_exactly():
    first, second = make_trainer(), make_trainer()
    first.train_step(0, *make_batch())
    file = ModelFile.from_bytes(
        ModelFile(SPEC, first.ema.network.state_dict(), first.state_dict()).to_bytes(), "checkpoint"
    )
    second.load_state_dict(file.weights, file.training_state)
    for trainer in (first, second):
        trainer.train_step(1, *make_batch())
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(second.ema.network.state_dict(), first.ema.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arch", "recipe"),
    [
        ("yolov3", "modern"),
        ("yolov3-spp", "darknet"),
        ("yolov3-tiny", "per-scale"),
        ("yolov2", "darknet"),
        ("yolov1", "darknet"),
    ],
)
def test_each_architecture_and_recipe_overfits_five_images(arch, recipe):
    size, steps = (192 if arch == "yolov1" else 96), 120
    spec = make_spec(arch, recipe=recipe, width=1 / 16, image_size=size)
    spec = spec.model_copy(update={"anchors": [(w, w) for w in np.linspace(16, 44, len(spec.anchors)).tolist()]})
    samples = [synthetic.generate_sample(seed, size) for seed in range(len(BOXES))]
    pixels = [np.pad(image, ((0, size - image.shape[0]), (0, size - image.shape[1]), (0, 0))) for image, _ in samples]
    ground_truths = [ground_truth for _, ground_truth in samples]
    images, targets = (
        torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255,
        Targets.from_ground_truths(ground_truths),
    )
    trainer = make_trainer(spec, steps, optimizer="adamw", learning_rate=0.002 if arch == "yolov1" else 0.01)
    for step in range(steps):
        trainer.train_step(step, images, targets)
    actual = Detector(trainer.ema.network, spec, "cpu", "fp32")(pixels, min_score=0.001)
    assert evaluate_coco(ground_truths, actual, 3).metrics["ap50"] > 0.8
