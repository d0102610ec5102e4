"""Detection metrics under the COCO and PASCAL VOC protocols. `summary` computes both."""
