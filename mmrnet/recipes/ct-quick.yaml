# For a small cohort or a machine without a GPU: a frozen ImageNet encoder sees each slice once,
# and only small heads are trained. Five folds give the fusion every development patient.
modality: ct
network:
  name: resnet18.a1_in1k
  frozen: true
head:
  dropout: 0.25
training:
  optimizer: adamw
  epochs: 20
  batch_size: 512
  images_per_bag: 32
  learning_rate: 0.003
  weight_decay: 1
  mixed_precision: false
split:
  folds: 5
