# "Multi-cancer analysis of histopathologic MSI screening based on digital histology image"
modality: slide
exclude_labels: [MSI-L]
network:
  name: efficientnet_b0
  trainable_share: 0.25
training:
  optimizer: adam
  epochs: 30
  batch_size: 256
  images_per_patient: 128
  learning_rate: 0.00001
  schedule: constant
  weight_decay: 0
  balance: batches
  augment: {rotate_deg: 25, flip: true, shift: 0, zoom: 0, brightness: 0, contrast: 0}
split:
  folds: 5
slide:
  tile_px: 512
  image_px: 224
  min_tissue_fraction: 0.1
  stain: macenko
  tumour: {required: true, min_score: 0.95}
