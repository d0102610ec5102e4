"""The code of a logged model. MLflow stores this file and `yolo_core` with the model, so neither may import Ray."""

import itertools
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.pyfunc.model import PythonModel

from yolo_core.images import ImageError, Letterbox

_BATCH_SIZE = 16


class DetectorModel(PythonModel):
    """Maps the `image` column (encoded images) to `detections` (boxes, in pixels of the oriented original)."""

    def load_context(self, context: Any) -> None:
        from yolo_core.detector import Detector  # saving a model imports this file, and must not import torch

        self.detector = Detector.load(context.artifacts["model"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        min_score = (params or {}).get("min_score")
        if min_score is not None and not 0 <= min_score <= 1:
            raise mlflow.MlflowException.invalid_parameter_value(f"min_score must be from 0 to 1, not {min_score}")
        boxes_by_row = []
        for batch in itertools.batched(enumerate(model_input["image"]), _BATCH_SIZE):
            letterboxed_images = [self._letterbox_image(row_index, image) for row_index, image in batch]
            for detections in self.detector.detect_painted(letterboxed_images, min_score):
                boxes_by_row.append([box._asdict() for box in self.detector.named(detections)])
        return pd.DataFrame({"detections": boxes_by_row}, model_input.index)

    def _letterbox_image(self, row_index: int, image: object) -> tuple[np.ndarray, Letterbox]:
        try:
            if not isinstance(image, bytes | bytearray):  # the detector would open a string as a path on the server
                raise ImageError(f"expected the bytes of an image file, not {type(image).__name__}")
            return self.detector.paint(bytes(image))
        except ImageError as error:  # MLflow's server responds to this error code with HTTP 400
            raise mlflow.MlflowException.invalid_parameter_value(f"the image in row {row_index}: {error}") from None


mlflow.models.set_model(DetectorModel())
