import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.models import SPEC, compute_gradient, make_spec, make_targets, make_trainer
from yolo_core import devices
from yolo_core.datasets import synthetic
from yolo_core.settings import AugmentSettings
from yolo_core.training.augmentation import (
    apply_augmentation,
    sample_augmentation,
)


@pytest.fixture
def compile_counter():
    """Counts the compiled graphs, and runs them without code generation. A graph break would raise."""
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=(counter := CompileCounterWithBackend("eager"))):
        yield counter


@pytest.mark.parametrize(
    "arch, recipe",
    [("yolov3-tiny", "modern"), ("yolov3-tiny", "per-scale"), ("yolov2", "darknet"), ("yolov1", "darknet")],
)
def test_network_and_loss_compile_once_for_all_box_counts(compile_counter, arch, recipe):
    spec = make_spec(arch, recipe=recipe, width=1 / 64, image_size=128)
    compiled, eager = make_trainer(spec, compile=True), make_trainer(spec)
    images = torch.rand(5, 3, 128, 128)
    for box_count in (0, 3, 40, 200):
        targets = make_targets(*[[(n / 4, 4, 30 + n / 3, 40, n % 3) for n in range(box_count)]] * 5)
        terms = []
        for trainer in (compiled, eager):
            torch.manual_seed(0)  # for dropout
            terms.append(trainer.forward_backward(images, targets, torch.tensor(100.0 * box_count)))
        torch.testing.assert_close(*terms)
    assert compile_counter.frame_count == 2


def test_augmentation_compiles_for_more_sizes_than_the_default_recompile_limit(compile_counter):
    compiled_apply = devices.compile_static(apply_augmentation)
    for size in [*range(32, 42)] * 2:
        ground_truths, content_boxes = (
            [synthetic.generate_sample(seed, 64)[1] for seed in range(2)],
            np.tile([0, 0, size, size], (2, 1)),
        )
        augmentation, _ = sample_augmentation(
            ground_truths, content_boxes, size, AugmentSettings(), np.random.default_rng(size)
        )
        images = torch.randint(256, (2, size, size, 3), dtype=torch.uint8)
        torch.testing.assert_close(compiled_apply(images, augmentation), apply_augmentation(images, augmentation))
    assert compile_counter.frame_count == 10


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.cluster), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_compiled_gradient_equals_the_eager_gradient(device):
    torch.compiler.reset()
    actual, expected = (compute_gradient(make_trainer(SPEC, device=device, compile=on)) for on in (True, False))
    assert (actual - expected).norm() < (0.01 if device == "cuda" else 1e-4) * expected.norm()
