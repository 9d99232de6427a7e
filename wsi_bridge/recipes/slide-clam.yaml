# "Data-efficient and weakly supervised computational pathology on whole-slide images". The other
# three baselines extend this recipe, so that all four read the same features.
modality: slide
network:
  name: resnet50.a1_in1k
  frozen: true
head:
  architecture: clam
  hidden: [512]
  dropout: 0.25
training:
  optimizer: adam
  epochs: 20
  batch_size: 512
  images_per_patient: 128
  images_per_bag: 128
  learning_rate: 0.0002
  weight_decay: 0.00001
  balance: batches
split:
  folds: 5
slide:
  tile_px: 256
  image_px: 256
  stain: none
