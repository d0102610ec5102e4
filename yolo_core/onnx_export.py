"""Export to ONNX with decoding included: letterboxed images in, boxes and scores out."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from yolo_core.detector import InferenceModel
from yolo_core.errors import RunError, UserError
from yolo_core.images import MAX_STRIDE
from yolo_core.model_file import ModelFile

try:
    import onnx
    import onnxruntime
    import onnxscript  # noqa: F401 (torch's exporter needs it)
except ImportError:
    raise UserError("export to ONNX needs more packages: install yolo-ray with its `onnx` extra") from None

type InputShape = tuple[int, int, int]
"""Batch size, height and width."""

_OPSET_VERSION = 18
_INPUT_NAME = "images"
_ABSOLUTE_TOLERANCES = {"boxes": 0.1, "scores": 0.002}
"""By output name, in output order. Boxes are in pixels, and scores range from 0 to 1."""
_RELATIVE_TOLERANCE = 1e-3
_TEST_PATTERN_SIZE = 6


def export_onnx(model_file: ModelFile) -> tuple[bytes, dict[str, float]]:
    """Return the ONNX file, and for each output the maximum absolute difference between onnxruntime and PyTorch."""
    spec, size = model_file.spec, model_file.spec.image_size
    model = InferenceModel(model_file.build_network(), spec).eval()
    dynamic_axes = {0: torch.export.Dim("batch")}
    if spec.architecture.has_fixed_input_size:
        example_shape = (2, size, size)
        test_shapes = [(1, size, size), (3, size, size)]
    else:
        dynamic_axes |= {2: MAX_STRIDE * torch.export.Dim("rows"), 3: MAX_STRIDE * torch.export.Dim("columns")}
        example_shape = (2, 3 * MAX_STRIDE, 5 * MAX_STRIDE)  # torch.export specializes on equal sizes and on 1
        test_shapes = [(1, size, size), (3, MAX_STRIDE, size), (2, size + MAX_STRIDE, 2 * MAX_STRIDE)]

    with _silence_exporter():
        program = torch.onnx.export(
            model,
            (_generate_images(example_shape),),
            input_names=[_INPUT_NAME],
            output_names=list(_ABSOLUTE_TOLERANCES),
            dynamic_shapes=(dynamic_axes,),
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    onnx.helper.set_model_props(proto, {"classes": json.dumps(spec.classes), "spec": spec.model_dump_json()})
    data = proto.SerializeToString()
    return data, verify_onnx(data, model, test_shapes)


def verify_onnx(data: bytes, model: InferenceModel, input_shapes: Sequence[InputShape]) -> dict[str, float]:
    """Compare the ONNX file with `model` on a batch of each shape, and return each output's maximum difference.

    Raises RunError if a difference exceeds the tolerances.
    """
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    max_differences = dict.fromkeys(_ABSOLUTE_TOLERANCES, 0.0)
    for input_shape in input_shapes:
        images = _generate_images(input_shape)
        actual_outputs = session.run(None, {_INPUT_NAME: images.numpy()})
        expected_outputs = [output.numpy() for output in model(images)]
        for name, actual, expected in zip(_ABSOLUTE_TOLERANCES, actual_outputs, expected_outputs, strict=True):
            is_close = actual.shape == expected.shape and np.allclose(
                actual, expected, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCES[name]
            )
            if not is_close:
                raise RunError(
                    f"onnxruntime's {name} differ from PyTorch's for an input of shape {tuple(images.shape)}, "
                    "so no file was written"
                )
            max_differences[name] = max(max_differences[name], float(np.abs(actual - expected).max()))
    return max_differences


def _generate_images(input_shape: InputShape) -> Tensor:
    """Return (B, 3, H, W) float32 images in 0..1, the same on each call: blocks of random color with sharp edges."""
    batch_size, height, width = input_shape
    generator = torch.Generator().manual_seed(0)
    colors = torch.rand(batch_size, 3, _TEST_PATTERN_SIZE, _TEST_PATTERN_SIZE, generator=generator)
    return F.interpolate(colors, (height, width))


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings about its internals. `verify_onnx` checks the result."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
