import pytest
import torch

from tests.support.models import make_spec, make_targets
from yolo_core.architectures import get_architecture, get_recipe
from yolo_core.losses import build_loss
from yolo_core.settings import LossSettings

OUTPUT_SHAPES = {  # for 3 classes and an image size of 128
    "yolov3": [(1, 24, 16, 16), (1, 24, 8, 8), (1, 24, 4, 4)],
    "yolov2": [(1, 40, 4, 4)],
    "yolov1": [(1, 2, 2, 13)],
}
COMBINATIONS = [(arch, recipe) for arch in OUTPUT_SHAPES for recipe in get_architecture(arch).recipe_names]


def compute_output_gradient(arch, recipe, targets, **settings):
    torch.manual_seed(0)
    outputs = [torch.randn(shape).mul(0.3).requires_grad_() for shape in OUTPUT_SHAPES[arch]]
    loss = build_loss(make_spec(arch, recipe=recipe, image_size=128), LossSettings(**settings))
    gradients = torch.autograd.grad(loss(outputs, targets, 0).sum(), outputs)
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(("arch", "recipe"), COMBINATIONS)
@pytest.mark.parametrize("setting_name", LossSettings.model_fields)
def test_loss_each_supported_setting_changes_gradient(arch, recipe, setting_name):
    targets = make_targets([(10, 10, 40, 60, 1), (50, 40, 120, 110, 2)])
    is_supported = setting_name != "ignore_threshold" or get_recipe(arch, recipe).has_ignore_threshold

    default_gradient = compute_output_gradient(arch, recipe, targets)
    changed_gradient = compute_output_gradient(arch, recipe, targets, **{setting_name: 0.2})

    assert torch.equal(default_gradient, changed_gradient) != is_supported


@pytest.mark.parametrize(("arch", "recipe"), COMBINATIONS)
def test_loss_batch_without_boxes_has_finite_nonzero_gradient(arch, recipe):
    gradient = compute_output_gradient(arch, recipe, make_targets([]))
    assert gradient.isfinite().all() and gradient.any()
