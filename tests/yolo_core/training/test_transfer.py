import pytest
import torch

from tests.support.models import make_spec
from yolo_core.errors import UserError
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network
from yolo_core.models.decoding import build_decoder
from yolo_core.training.transfer import transfer_weights


def make_narrow_spec(arch, classes=3):
    return make_spec(arch, classes, width=1 / 16, image_size=128)


@pytest.mark.parametrize("arch", ["yolov3", "yolov3-tiny", "yolov1"])
def test_transfer_weights_with_other_classes_keeps_boxes_and_matching_classes(arch):
    source_spec = make_narrow_spec(arch, ["cat", "dog", "hen"])
    target_spec = make_narrow_spec(arch, ["fox", "hen", "owl", "cat"])
    source = build_network(source_spec).eval()

    target = transfer_weights(ModelFile(source_spec, source.state_dict()), target_spec).eval()

    images = torch.rand(1, 3, 128, 128)
    source_boxes, source_scores = build_decoder(source_spec)(source(images))
    target_boxes, target_scores = build_decoder(target_spec)(target(images))
    torch.testing.assert_close(target_boxes, source_boxes)
    torch.testing.assert_close(target_scores[..., [3, 1]], source_scores[..., [0, 2]])


@pytest.mark.parametrize(
    ("source_arch", "target_arch"), [("darknet53", "yolov3"), ("darknet19", "yolov2"), ("yolov3", "yolov3-spp")]
)
def test_transfer_weights_from_other_architecture_copies_backbone(source_arch, target_arch):
    source_spec = make_narrow_spec(source_arch)
    source = build_network(source_spec)

    target = transfer_weights(ModelFile(source_spec, source.state_dict()), make_narrow_spec(target_arch))

    torch.testing.assert_close(target.backbone.state_dict(), source.backbone.state_dict(), rtol=0, atol=0)


def test_transfer_weights_with_incompatible_backbone_raises():
    source_spec = make_narrow_spec("darknet19")
    source = ModelFile(source_spec, build_network(source_spec).state_dict())
    with pytest.raises(UserError, match=r"darknet19 .* does not fit yolov3"):
        transfer_weights(source, make_narrow_spec("yolov3"))
