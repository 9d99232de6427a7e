# What `mmrnet demo` trains: a tiny network, from scratch, on small images. It suits phantoms only.
modality: ct
network:
  name: test_resnet
  pretrained: false
head:
  pooling: top-k
training:
  optimizer: adamw
  epochs: 8
  batch_size: 64
  images_per_patient: 16
  images_per_bag: 8
  learning_rate: 0.003
  weight_decay: 0.01
split:
  test_fraction: 0.3
  held_out_fraction: 0.3
ct:
  image_px: 64
