import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError

from tests.support.models import make_spec, make_targets
from yolo_core.architectures import ARCHITECTURES, RECIPES, get_architecture, get_recipe
from yolo_core.losses import build_loss
from yolo_core.losses.assignment import get_assigner
from yolo_core.models import build_network
from yolo_core.models.decoding import build_decoder
from yolo_core.settings import LossSettings, NetworkSettings, OptimizerSettings, PlanSettings

COMBINATIONS = [(arch, recipe) for arch, record in ARCHITECTURES.items() for recipe in record.recipe_names]


class AllSettings(PlanSettings, OptimizerSettings, LossSettings, NetworkSettings):
    """pydantic validates the last base's fields first, so the recipe precedes the defaults that depend on it."""


@pytest.mark.parametrize(("arch", "recipe"), COMBINATIONS)
def test_record_builds_matching_network_loss_and_decoder(arch, recipe):
    spec = make_spec(arch, recipe=recipe, width=1 / 64, image_size=64)
    network, images = build_network(spec).eval(), torch.rand(2, 3, 64, 64)
    loss = build_loss(spec, LossSettings())

    with torch.no_grad():
        features, outputs = network.backbone(images), network(images)
    terms = loss(outputs, make_targets([(4, 4, 30, 40, 0)], [(8, 8, 50, 50, 2)]), torch.tensor(0))

    assert tuple(64 // feature.shape[-1] for feature in features) == network.backbone.strides
    assert terms.shape == (len(loss.term_names),) and terms.isfinite().all()
    if spec.architecture.has_anchors:
        assert tuple(64 // output.shape[-1] for output in outputs) == spec.architecture.strides
    if not spec.is_classifier:
        boxes, scores = build_decoder(spec)(outputs)
        assert scores.shape == (*boxes.shape[:2], 3)


def test_lookup_unknown_key_raises():
    with pytest.raises(ValueError, match="unknown architecture 'darknet99'"):
        get_architecture("darknet99")
    with pytest.raises(ValueError, match="yolov2 has only the darknet recipe, not modern"):
        get_recipe("yolov2", "modern")


def test_builder_missing_component_raises():
    with pytest.raises(ValueError, match="no decoder"):
        build_decoder(make_spec("darknet19"))
    with pytest.raises(ValueError, match="no anchor assigner"):
        get_assigner(make_spec("yolov1"))


@pytest.mark.parametrize(
    ("arch", "recipe"), [pair for pair in COMBINATIONS if not ARCHITECTURES[pair[0]].is_classifier]
)
def test_settings_apply_every_recipe_default(arch, recipe):
    expected = get_recipe(arch, recipe).setting_defaults
    settings = AllSettings(arch=arch, recipe=recipe)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_settings_default_recipe_depends_on_architecture():
    assert [NetworkSettings(arch=arch).recipe for arch in ("yolov3", "yolov2")] == ["modern", "darknet"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"arch": "yolov9"}, "yolov3-tiny"),
        ({"arch": "darknet53"}, "yolov3-tiny"),
        ({"recipe": "unknown"}, "per-scale"),
        ({"arch": "yolov1", "recipe": "modern"}, "omit --recipe"),
        ({"arch": "yolov2", "anchors": [(1, 1)]}, "takes 5 anchors, not 1"),
    ],
)
def test_settings_invalid_network_rejected(fields, message):
    with pytest.raises(ValidationError, match=message):
        AllSettings(**fields)


def test_recipes_all_used_by_an_architecture():
    used_recipes = [recipe for record in ARCHITECTURES.values() for recipe in record.recipes]
    assert [key for key, recipe in RECIPES.items() if recipe not in used_recipes] == []


def test_import_without_torch_leaves_image_libraries_unchanged():
    script = """
import sys, cv2
from PIL import Image
cv2.setNumThreads(3)
before = Image.MAX_IMAGE_PIXELS, cv2.getNumThreads()
from yolo_core import anchors, architectures, images, iterators, settings, spec, structures
assert "torch" not in sys.modules
assert (Image.MAX_IMAGE_PIXELS, cv2.getNumThreads()) == before
images.configure_image_libraries()
assert Image.MAX_IMAGE_PIXELS is None and cv2.getNumThreads() <= 1
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
