# COCO 2017: train2017, scored on val2017.
# Unpack train2017.zip, val2017.zip and annotations_trainval2017.zip in one directory, then:
#
#     yolo-ray train --config configs/coco.yaml --data PATH/coco
#
# These settings have not been run. As goals, the published AP at 416 is 31.0 for darknet and 37.5 for PaddleDetection.
# Both start from an ImageNet backbone: add --weights darknet53.conv.74.
data: data/coco

arch: yolov3
image_size: 416
epochs: 300
batch_size: 64
optimizer: nesterov
mosaic: 1.0
mixup: 0.1
scale: 0.5
saturation: 0.7
brightness: 0.4
final_epochs: 15
validate_every: 5
