# "High accuracy epidermal growth factor receptor mutation prediction via histopathological deep
# learning"
modality: slide
network:
  name: resnet50
  pretrained: false
training:
  optimizer: adam
  epochs: 20
  batch_size: 80
  images_per_patient: 256
  learning_rate: 0.001
  schedule: constant
  weight_decay: 0
  augment:
    rotate_deg: 180
    flip: true
    shift: 0
    zoom: 0
    brightness: 0.2
    contrast: 0.2
    saturation: 0.25
    hue: 0.04
    blur_px: 1.5
split:
  held_out_fraction: 0.3
decision:
  rule: double
  sensitivity: 1
  specificity: 0.9
  by: subtype
slide:
  tile_px: 320
  image_px: 320
  stain: none
  tumour: {required: true, min_score: 0}
