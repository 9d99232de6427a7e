# Ours. A ridge regression on a frozen encoder's features, which is kept from learning the hospital
# and its stain. It needs no GPU and no tumour finder.
modality: slide
network:
  name: vit_small_patch14_dinov2.lvd142m
  frozen: true
  features: spreads
head:
  penalty: 0.1
  site_penalty: 10
  augmented_copy: true
training:
  augment: {stain: 0.35, flip: true, rotate_deg: 0, shift: 0, zoom: 0, contrast: 0}
  # The rest is for a head that cannot be solved exactly, such as one with attention.
  epochs: 40
  batch_size: 512
  images_per_patient: 8
  images_per_bag: 8
  learning_rate: 0.05
  weight_decay: 0.015
  mixed_precision: false
split:
  folds: 5
