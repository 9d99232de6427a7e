# What `mmrnet demo --slides` trains: a tiny network, from scratch. It suits phantoms only.
modality: slide
network:
  name: test_resnet
  pretrained: false
head:
  pooling: attention
training:
  optimizer: adamw
  epochs: 15
  batch_size: 64
  images_per_patient: 16
  images_per_bag: 8
  learning_rate: 0.003
  weight_decay: 0.01
  augment: {rotate_deg: 0, flip: true}
split:
  test_fraction: 0.3
  held_out_fraction: 0.3
slide:
  tile_px: 256
  image_px: 64
  max_tiles: 48
