import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.support.model_files import make_untrained_model
from tests.support.models import make_spec
from yolo_core.datasets.synthetic import generate_sample
from yolo_core.detector import Detector, batch_by_padded_size, suppress
from yolo_core.images import ImageError, Letterbox
from yolo_core.models import build_network
from yolo_core.models.decoding import build_decoder
from yolo_core.spec import ModelSpec

WIDE_MODEL = pytest.param({"arch": "yolov3-tiny", "width": 0.5}, id="yolov3-tiny-0.5")
TIMM_MODEL = pytest.param({"arch": "yolov3", "backbone": "resnet10t"}, id="yolov3-resnet10t")
NARROW_MODELS = [pytest.param({"arch": arch}, id=arch) for arch in ("yolov1", "yolov2", "yolov3", "yolov3-spp")]


def generate_image(seed, size):
    return generate_sample(seed, size)[0]


@pytest.mark.parametrize("spec_fields", [*NARROW_MODELS, WIDE_MODEL, TIMM_MODEL])
def test_detector_mixed_image_sizes_matches_unfolded_network(spec_fields):
    model_file = make_untrained_model(**spec_fields)
    network, decoder = model_file.build_network(), build_decoder(model_file.spec)
    detector = Detector(network, model_file.spec, "cpu", "fp32")
    images = [
        generate_image(0, 200)[:90],
        generate_image(1, 150),
        generate_image(2, 200)[:, :70],
        generate_image(3, 200)[:90],
    ]

    detections = detector(images, min_score=0.001)

    for image, actual in zip(images, detections, strict=True):
        padded_image, letterbox = detector.paint(image)
        with torch.no_grad():
            boxes, scores = decoder(network(torch.from_numpy(padded_image).permute(2, 0, 1)[None] / 255))
        (expected,) = suppress(boxes, scores, [letterbox], model_file.spec, 0.001)
        assert actual.scores[0] == pytest.approx(expected.scores[0], rel=0.01)
        assert np.abs(actual.boxes - expected.boxes[0]).max(1).min() < 0.1
        assert (actual.boxes >= 0).all()
        assert (actual.boxes <= np.tile(letterbox.original_size, 2)).all()


def test_detector_invalid_input_raises():
    model_file = make_untrained_model("yolov3-tiny")
    detector = Detector(model_file.build_network(), model_file.spec)
    with pytest.raises(ImageError, match="uint8 RGB"):
        detector.find(np.zeros((8, 8, 3)))
    with pytest.raises(TypeError, match="find"):
        detector("photo.jpg")
    for min_score in (50, -0.1, float("nan")):
        with pytest.raises(ValueError, match="min_score must be from 0 to 1"):
            detector.find(generate_image(0, 64), min_score)
    with pytest.raises(ValueError, match="channel_order"):
        detector.find(generate_image(0, 64), channel_order="gbr")


def test_find_with_pillow_image_or_bgr_array_matches_file(tmp_path):
    model_file, pixels = make_untrained_model("yolov3-tiny"), generate_image(0, 200)[:90]
    detector = Detector(model_file.build_network(), model_file.spec, "cpu", "fp32")
    exif, path = Image.Exif(), tmp_path / "rotated.png"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).convert("RGBA").save(path, exif=exif)

    expected = detector.find(path, 0.001)

    assert expected
    with Image.open(path) as image:
        assert detector.find(image, 0.001) == expected
    assert detector.find(pixels[..., ::-1].copy(), 0.001, channel_order="bgr") == expected
    assert detector.find(path, 0.001, channel_order="bgr") == expected


@pytest.mark.parametrize(("format_version", "expected_values"), [(1, [27, 31]), (2, [0, 255])])
def test_paint_16_bit_image_follows_rule_of_stored_model(tmp_path, format_version, expected_values):
    model_file = make_untrained_model("yolov3-tiny")
    fields = model_file.spec.model_dump(exclude={"sixteen_bit_rule"}) | {"format_version": format_version}
    saved_again = ModelSpec.model_validate(fields).model_dump_json()
    detector = Detector(model_file.build_network(), ModelSpec.model_validate_json(saved_again))
    image = Image.fromarray(np.tile(np.repeat(np.uint16([7000, 8000]), 8), (16, 1)))
    image.save(tmp_path / "thermal.png")
    for source in (image, tmp_path / "thermal.png"):
        padded_image, _ = detector.paint(source)
        assert padded_image[0, [0, -1], 0].tolist() == expected_values


@pytest.mark.parametrize("spec_fields", [WIDE_MODEL, TIMM_MODEL])
def test_load_weights_matches_new_detector(spec_fields):
    model_file, image = make_untrained_model(**spec_fields), generate_image(0, 200)
    expected = Detector(model_file.build_network(), model_file.spec, "cpu", "fp32").find(image, 0.001)
    detector = Detector(build_network(model_file.spec), model_file.spec, "cpu", "fp32")
    detector.find(image)

    detector.load_weights(model_file.build_network())

    assert expected
    assert detector.find(image, 0.001) == expected


def test_batch_by_padded_size_never_mixes_sizes():
    landscape, portrait = Letterbox.fit(200, 100, 64, square=False), Letterbox.fit(100, 200, 64, square=False)
    assert list(batch_by_padded_size([landscape, portrait, landscape, landscape], 2)) == [[0, 2], [3], [1]]


def test_suppress_returns_per_class_maxima_in_original_pixels():
    letterbox = Letterbox.fit(200, 100, 100, square=True)  # scale 0.5, top padding 25
    boxes = torch.tensor([[10.0, 35, 50, 65], [11, 35, 51, 65], [0, 0, 20, 20], [60, 30, 120, 50]])
    scores = torch.tensor([[0.8, 0.0], [0.9, 0.5], [0.9, 0.0], [0.1, 0.3]])
    batch_scores = torch.stack([scores, scores / 10])

    first, second = suppress(boxes.expand(2, 4, 4), batch_scores, [letterbox] * 2, make_spec("yolov3"), 0.25)

    assert first.boxes.tolist() == [[22, 20, 102, 80], [22, 20, 102, 80], [120, 10, 200, 50]]
    assert first.labels.tolist() == [0, 1, 1]
    assert first.scores.tolist() == pytest.approx([0.9, 0.5, 0.3])
    assert second.boxes.shape == (0, 4)


@pytest.mark.parametrize("min_score", [0.001, 0.95])
def test_suppress_box_voting_is_independent_of_min_score(min_score):
    letterbox, spec = Letterbox.fit(128, 128, 128, square=True), make_spec("yolov3", box_voting=True)
    # The kept box, one that votes, and three that do not: low score, other class, low IoU.
    boxes = torch.tensor([[0.0, 0, 100, 100], [0, 0, 100, 75], [0, 0, 100, 90], [0, 0, 90, 100], [0, 0, 40, 100]])
    scores = torch.tensor([[1.0, 0], [0.55, 0], [0.09, 0], [0, 0.9], [0.9, 0]])

    (detections,) = suppress(boxes[None], scores[None], [letterbox], spec, min_score)

    kept_weight, voter_weight = (1 - 0.5) * (1 - 0.1), (0.75 - 0.5) * (0.55 - 0.1)
    expected_y2 = (100 * kept_weight + 75 * voter_weight) / (kept_weight + voter_weight)
    assert detections.boxes[0].tolist() == pytest.approx([0, 0, 100, expected_y2])
