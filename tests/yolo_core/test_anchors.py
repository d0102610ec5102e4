import numpy as np

from yolo_core.anchors import cluster_anchors, select_anchors
from yolo_core.architectures import get_architecture

DEFAULT_ANCHORS = np.array(get_architecture("yolov3-tiny").default_anchors, float)


def sample_box_sizes(centroids):
    """Return 50 sizes within 5% of each centroid."""
    box_sizes = np.repeat(centroids, 50, axis=0)
    return box_sizes * np.random.default_rng(0).uniform(0.95, 1.05, box_sizes.shape)


def test_select_anchors_poor_defaults_returns_centroids():
    centroids = np.array([[4, 40], [60, 5], [8, 90], [150, 9], [14, 200], [380, 20]])
    np.testing.assert_allclose(select_anchors(sample_box_sizes(centroids), DEFAULT_ANCHORS), centroids, rtol=0.03)


def test_select_anchors_good_defaults_returns_defaults():
    assert select_anchors(sample_box_sizes(DEFAULT_ANCHORS), DEFAULT_ANCHORS) is DEFAULT_ANCHORS


def test_cluster_anchors_fewer_boxes_than_anchors_repeats_sizes():
    assert cluster_anchors(np.array([[10.0, 20.0]]), 6).tolist() == [[10, 20]] * 6
