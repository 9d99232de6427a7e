# "Deep learning to assess microsatellite instability directly from histopathological whole slide
# images in endometrial cancer"
modality: slide
network:
  name: inception_v3
head:
  pooling: weighted
training:
  optimizer: rmsprop
  epochs: 20
  batch_size: 6
  images_per_bag: 1
  learning_rate: 0.003
  weight_decay: 0.0003
  augment: {rotate_deg: 0, shift: 0, zoom: 0, brightness: 0, contrast: 0}
slide:
  tile_px: 512
  image_px: 299
  foreground: eosin
  stain: none
  sampling: iterative
  min_distance: 3
  tumour: {required: true, min_score: 0.1, mask: true}
