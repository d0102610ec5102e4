import numpy as np
import pytest
from pydantic import ValidationError

from pipelines.anchors import anchors
from pipelines.config.data import AnchorsConfig
from pipelines.storage import filesystem
from tests.support.datasets import make_jpeg, make_voc_xml, write_files
from yolo_core.errors import UserError
from yolo_core.images import decode


@pytest.fixture
def make_config(tmp_path):
    def make_config(*boxes, **settings):
        label = make_voc_xml(*(("cat", *box) for box in boxes))
        files = {
            "train/a.jpg": make_jpeg(416, 320),
            "train/a.xml": label,
            "val/b.jpg": make_jpeg(416, 320),
            "val/b.xml": label,
        }
        return AnchorsConfig(data=write_files(tmp_path / "set", files), storage=tmp_path / "runs", **settings)

    return make_config


def test_anchors_thin_boxes_select_k_means(make_config):
    result = anchors(make_config((0, 0, 300, 10), (0, 0, 8, 200), arch="yolov3-tiny"))
    assert set(result.anchors["k_means"].sizes) == {(300, 10), (8, 200)}
    assert (result.used, result.anchors["k_means"].fit) == ("k_means", 1)
    assert result.anchors["default"].fit < 0.2
    assert "[8, 200]" in result.format_summary()


def test_anchors_visualization_shows_assigned_and_ignored_anchors(make_config):
    # The box equals the 156×198 anchor at a cell's center. Their IoU is 0.72 in the cells above and below,
    # and 0.66 in the cells to the left and right.
    config = make_config((130, 77, 286, 275), recipe="darknet")
    result = anchors(config)
    assert result.used == "default"
    assert [tuple(dict(level).values()) for level in result.levels] == [(8, 0, 0), (16, 0, 0), (32, 1, 2)]
    assert anchors(config.with_changes(ignore_threshold=0.65)).levels[2].ignored == 4
    panels = np.array_split(decode(filesystem.read_bytes(result.picture))[:-60].astype(int), 3, axis=1)
    has_green_pixels = [bool((panel[..., 1] - panel[..., 0] > 100).any()) for panel in panels]
    assert has_green_pixels == [False, False, True]


def test_anchors_config_yolov1_is_rejected(make_config):
    with pytest.raises(ValidationError, match="yolov1 has no anchors"):
        make_config(arch="yolov1")


def test_anchors_show_unknown_image_raises_user_error(make_config):
    with pytest.raises(UserError, match=r"no training image is named b\.jpg; a valid name is train/a\.jpg"):
        anchors(make_config((0, 0, 9, 9), show="b.jpg"))
