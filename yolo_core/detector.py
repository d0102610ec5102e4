"""The inference path from images to boxes, shared by validation, prediction, serving and export.

Models that are logged in MLflow call `Detector.load`, `paint`, `detect_painted` and `named`, so those names are fixed.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from yolo_core import devices
from yolo_core.cuda_graphs import GraphedFunction
from yolo_core.errors import UserError
from yolo_core.images import ImageError, Letterbox, convert_pillow_image, decode
from yolo_core.model_file import ModelFile
from yolo_core.models import Network
from yolo_core.models.blocks import fold_batch_norm, get_folded_state
from yolo_core.models.decoding import build_decoder
from yolo_core.nms import run_nms
from yolo_core.numpy_box_ops import box_size
from yolo_core.sixteen_bit import SixteenBitRule
from yolo_core.spec import ModelSpec
from yolo_core.structures import Detections

EVALUATION_MIN_SCORE = 0.001
"""AP integrates the whole precision-recall curve, so evaluation keeps almost all detections."""
_EAGER_BATCH_COUNT = 10  # a graph capture costs about as much as replay saves over this many batches

ImageLike = bytes | str | Path | Image.Image | np.ndarray
"""The contents of an image file, its path, a Pillow image, or oriented (height, width, 3) uint8 pixels."""
ChannelOrder = Literal["rgb", "bgr"]


class Box(NamedTuple):
    """One detection, in pixels of the original image after EXIF orientation."""

    label: str
    score: float
    x1: float
    y1: float
    x2: float
    y2: float


class InferenceModel(nn.Module):
    """A frozen copy of a network with batch norm folded in, followed by its decoder."""

    def __init__(self, network: Network, spec: ModelSpec, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        require_detector(spec)
        self.network = copy.deepcopy(network).eval()
        self.decoder = build_decoder(spec)
        self.dtype = dtype
        fold_batch_norm(self.network)
        self.network.to(dtype).requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, 3, H, W) RGB in [0, 1] to (B, N, 4) xyxy boxes in input pixels and (B, N, num_classes) scores."""
        return self.decoder(self.network(images.to(self.dtype)))


class Detector:
    """Detects objects in images. The result for one image does not depend on the rest of its batch.

    In all methods, `min_score` is the lowest score to keep, from 0 to 1. It defaults to `spec.score_threshold`.
    `channel_order` is that of images given as arrays; OpenCV's are "bgr".
    """

    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        device: torch.device | str | None = None,
        precision: str = "auto",
        *,
        cuda_graphs: bool = False,
    ) -> None:
        self.spec = spec
        self.device = torch.device(device or devices.get_default_device())
        self.model = InferenceModel(network, spec, devices.select_dtype(self.device, precision))
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._forward: Callable[[Tensor], tuple[Tensor, Tensor]] = self.model
        if cuda_graphs and devices.supports_graphs(self.device):
            self._forward = GraphedFunction(self.model, self.device, _EAGER_BATCH_COUNT)

    @classmethod
    def load(cls, path: str | Path, device: torch.device | str | None = None, precision: str = "auto") -> Self:
        """Load a local model directory, model file or checkpoint."""
        model_file = ModelFile.from_path(path)
        return cls(model_file.build_network(), model_file.spec, device, precision)

    def load_weights(self, network: Network) -> None:
        """Copy the weights of a network of the same architecture, in place, so that captured graphs stay valid."""
        self.model.network.load_state_dict(get_folded_state(network))

    def find(
        self, image: ImageLike, min_score: float | None = None, *, channel_order: ChannelOrder = "rgb"
    ) -> list[Box]:
        """Return the boxes in one image, by descending score."""
        (detections,) = self([image], min_score, channel_order=channel_order)
        return self.named(detections)

    def __call__(
        self,
        images: Sequence[ImageLike],
        min_score: float | None = None,
        batch_size: int = 16,
        *,
        channel_order: ChannelOrder = "rgb",
    ) -> list[Detections]:
        """Return the detections in each image, as arrays."""
        if isinstance(images, bytes | str | Path | Image.Image):
            raise TypeError(f"images must be a sequence, not {type(images).__name__}; use find() for one image")
        detections = []
        for image_batch in itertools.batched(images, batch_size):
            letterboxed_images = [self.paint(image, channel_order) for image in image_batch]
            detections += self.detect_painted(letterboxed_images, min_score, batch_size)
        return detections

    def named(self, detections: Detections) -> list[Box]:
        """Convert `detections` to boxes with class names."""
        rows = zip(detections.labels.tolist(), detections.scores.tolist(), detections.boxes.tolist(), strict=True)
        return [Box(self.spec.classes[label], score, *coordinates) for label, score, coordinates in rows]

    def paint(self, image: ImageLike, channel_order: ChannelOrder = "rgb") -> tuple[np.ndarray, Letterbox]:
        """Return the (H, W, 3) uint8 padded image for the network's input, and its letterbox. Thread-safe."""
        pixels = _load_pixels(image, channel_order, self.spec.sixteen_bit_rule)
        height, width = pixels.shape[:2]
        letterbox = self.spec.letterbox(width, height)
        return letterbox.paint(pixels), letterbox

    def detect_painted(
        self,
        letterboxed_images: Sequence[tuple[np.ndarray, Letterbox]],
        min_score: float | None = None,
        batch_size: int = 16,
    ) -> list[Detections]:
        """Return the detections for results of `paint`, in their order. The padded sizes may differ."""
        letterboxes = [letterbox for _, letterbox in letterboxed_images]
        detections_by_index: dict[int, Detections] = {}
        for indices in batch_by_padded_size(letterboxes, batch_size):
            padded_images, batch_letterboxes = zip(*(letterboxed_images[index] for index in indices), strict=True)
            detections = self.detect_batch(torch.from_numpy(np.stack(padded_images)), batch_letterboxes, min_score)
            detections_by_index.update(zip(indices, detections, strict=True))
        return [detections_by_index[index] for index in range(len(letterboxed_images))]

    @torch.inference_mode()
    def detect_batch(
        self, padded_images: Tensor, letterboxes: Sequence[Letterbox], min_score: float | None = None
    ) -> list[Detections]:
        """Return the detections in one (B, H, W, 3) uint8 batch."""
        boxes, scores = self._forward(devices.preprocess_batch(padded_images, self.device))
        return suppress(boxes, scores, letterboxes, self.spec, min_score)


def require_detector(spec: ModelSpec) -> None:
    if spec.is_classifier:
        raise UserError(f"this model is a {spec.arch} classifier; pass it to `train --weights` to train a detector")


def batch_by_padded_size(letterboxes: Sequence[Letterbox], batch_size: int) -> Iterator[list[int]]:
    """Yield batches of indices into `letterboxes`, each with a single padded size."""
    indices_by_size = defaultdict(list)
    for index, letterbox in enumerate(letterboxes):
        indices_by_size[letterbox.padded_size].append(index)
    for indices in indices_by_size.values():
        yield from map(list, itertools.batched(indices, batch_size))


def suppress(
    boxes: Tensor, scores: Tensor, letterboxes: Sequence[Letterbox], spec: ModelSpec, min_score: float | None = None
) -> list[Detections]:
    """Apply per-class NMS, and map the kept boxes to each original image.

    `boxes` is (B, N, 4) xyxy in input pixels, and `scores` is (B, N, num_classes).
    """
    if min_score is None:
        min_score = spec.score_threshold
    if not 0 <= min_score <= 1:
        raise ValueError(f"min_score must be from 0 to 1, not {min_score}")
    detections = []
    for letterbox, nms_output in zip(letterboxes, run_nms(boxes, scores, spec, min_score), strict=True):
        rows = nms_output.numpy()  # x1, y1, x2, y2, score, label
        original_boxes = letterbox.inverse_transform_boxes(rows[:, :4])
        keep_mask = (box_size(original_boxes) > 0).all(1)  # clipping makes a box in the padding empty
        labels = rows[keep_mask, 5].astype(np.int64)
        detections.append(Detections(original_boxes[keep_mask], labels, scores=rows[keep_mask, 4]))
    return detections


def _load_pixels(image: ImageLike, channel_order: ChannelOrder, sixteen_bit_rule: SixteenBitRule) -> np.ndarray:
    if channel_order.lower() not in ("rgb", "bgr"):
        raise ValueError(f"channel_order must be 'rgb' or 'bgr', not {channel_order!r}")
    if isinstance(image, Image.Image):
        return convert_pillow_image(image, sixteen_bit_rule)
    if not isinstance(image, np.ndarray):
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
        return decode(data, sixteen_bit_rule=sixteen_bit_rule)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        raise ImageError(f"pixels must be (height, width, 3) uint8 RGB or BGR, not {image.shape} {image.dtype}")
    return image[..., ::-1] if channel_order.lower() == "bgr" else image
