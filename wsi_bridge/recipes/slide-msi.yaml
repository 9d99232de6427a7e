# Ours. A frozen encoder sees each tile once, and a regularised linear head is trained on its
# features. It needs no GPU and no tumour finder. A pathology foundation model can take the
# encoder's place.
modality: slide
network:
  name: convnext_tiny.fb_in1k
  frozen: true
  features: stages
training:
  epochs: 40
  batch_size: 512
  images_per_patient: 8
  images_per_bag: 8
  learning_rate: 0.05
  weight_decay: 0.015
  mixed_precision: false
split:
  folds: 5
