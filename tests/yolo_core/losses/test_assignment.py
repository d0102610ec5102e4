import pytest
import torch

from tests.support.models import make_spec, make_targets
from yolo_core.losses.assignment import get_assigner
from yolo_core.models.decoding import AnchorDecoder

ANCHORS = [(4, 4), (16, 16), (20, 16), (40, 40), (100, 100), (200, 200)]
GRID = AnchorDecoder(make_spec("yolov3-tiny", anchors=ANCHORS)).build_grid([(4, 4), (2, 2)])
BOX = (12, 20, 28, 36, 0)  # 16 × 16, centered at (1.25, 1.75) cells of stride 16


def assign_targets(recipe, targets, ignore_threshold=0.7):
    """Assign on `GRID`, with each prediction equal to its anchor box."""
    assigner = get_assigner(make_spec("yolov3-tiny", recipe=recipe))
    return assigner(GRID, targets, GRID.anchor_boxes[None], ignore_threshold)


def describe_predictions(mask):
    """Return the (stride, column, row, anchor width) of each prediction in a (1, N) mask."""
    descriptions = torch.cat([GRID.strides, GRID.cells, GRID.anchors[:, :1]], dim=1)
    return {tuple(row) for row in descriptions[mask[0]].tolist()}


def get_positives(assignment):
    return describe_predictions(assignment.matched_gt_indices >= 0)


def get_ignored(assignment):
    return describe_predictions((assignment.matched_gt_indices < 0) & ~assignment.negative_mask)


def test_darknet_assigner_matches_best_anchor():
    assignment = assign_targets("darknet", make_targets([BOX]))
    assert get_positives(assignment) == {(16, 1, 1, 16)}
    assert get_ignored(assignment) == set()


def test_darknet_assigner_ignores_predictions_above_threshold():
    assignment = assign_targets("darknet", make_targets([BOX]), ignore_threshold=0.3)
    assert get_ignored(assignment) == {(16, 1, 1, 20)}  # IoU 168 / 408


def test_darknet_assigner_many_boxes_drops_none():
    cell_boxes = [(x, y, x + 16, y + 16, 0) for x in range(0, 64, 16) for y in range(0, 64, 16)]
    assignment = assign_targets("darknet", make_targets([BOX] * 300 + cell_boxes))
    assert len(get_positives(assignment)) == 16


def test_per_scale_assigner_matches_each_level_and_ignores_similar_anchors():
    assignment = assign_targets("per-scale", make_targets([BOX]))
    assert get_positives(assignment) == {(16, 1, 1, 16), (32, 0, 0, 40)}
    assert get_ignored(assignment) == {(16, 1, 1, 20)}


def test_modern_assigner_matches_anchors_within_size_ratio_in_three_cells():
    fine_positives = {(16, *cell, width) for cell in [(1, 1), (0, 1), (1, 2)] for width in (16, 20)}
    coarse_positives = {(32, 0, 0, 40), (32, 1, 0, 40), (32, 0, 1, 40)}
    assert get_positives(assign_targets("modern", make_targets([BOX]))) == fine_positives | coarse_positives


def test_modern_assigner_tiny_box_on_image_edge_matches_best_anchor():
    assignment = assign_targets("modern", make_targets([(63.8, 63.8, 64.2, 64.2, 0)]))
    assert get_positives(assignment) == {(16, 3, 3, 4)}


def test_modern_assigner_conflict_prefers_center_cell_then_later_box():
    matched_gt_indices, _ = assign_targets("modern", make_targets([BOX, BOX, (28, 20, 44, 36, 0)]))
    assert (16, 1, 1, 16) in describe_predictions(matched_gt_indices == 1)
    assert describe_predictions(matched_gt_indices == 0) == set()


@pytest.mark.parametrize("recipe", ["darknet", "per-scale", "modern"])
def test_assigner_crowd_has_no_positives_and_ignores_predictions_inside(recipe):
    targets = make_targets([(0, 0, 16, 16, 0)])
    crowd_targets = targets._replace(valid_mask=targets.crowd_mask, crowd_mask=targets.valid_mask)
    assignment = assign_targets(recipe, crowd_targets)
    assert get_positives(assignment) == set()
    assert get_ignored(assignment) == {(16, 0, 0, 4), (16, 0, 0, 16), (16, 0, 0, 20)}
