import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from yolo_core import box_ops, numpy_box_ops


@st.composite
def generate_box(draw):
    """A (1, 4) float64 box."""
    x, y = draw(st.floats(-100, 100)), draw(st.floats(-100, 100))
    width, height = draw(st.floats(1, 200)), draw(st.floats(1, 200))
    return torch.tensor([[x, y, x + width, y + height]], dtype=torch.float64)


@given(generate_box(), generate_box())
def test_iou_matches_torchvision(box1, box2):
    expected_iou = pytest.approx(ops.box_iou(box1, box2).item(), abs=1e-6)
    expected_loss = pytest.approx(ops.complete_box_iou_loss(box1, box2).item(), abs=1e-4)
    assert box_ops.box_iou(box1, box2).item() == expected_iou
    assert numpy_box_ops.pairwise_iou(box1.numpy(), box2.numpy()).item() == expected_iou
    assert 1 - box_ops.complete_iou(box1, box2).item() == expected_loss


@given(generate_box(), generate_box())
def test_shape_iou_equal_in_torch_and_numpy(box1, box2):
    size1, size2 = box_ops.box_size(box1), box_ops.box_size(box2)
    expected = numpy_box_ops.shape_iou(size1.numpy(), size2.numpy()).item()
    assert box_ops.shape_iou(size1, size2).item() == pytest.approx(expected)


def test_pairwise_iou_has_one_row_per_first_box():
    boxes1 = np.array([[0, 0, 2, 2], [1, 0, 3, 2]], np.float32)
    boxes2 = np.array([[0, 0, 2, 2], [0, 0, 1, 2], [5, 5, 6, 6]], np.float32)
    ious = numpy_box_ops.pairwise_iou(boxes1, boxes2)
    assert ious.dtype == np.float32
    np.testing.assert_allclose(ious, [[1, 1 / 2, 0], [1 / 3, 0, 0]])
