# "Clinical-grade computational pathology using weakly supervised deep learning on whole slide
# images"
extends: slide-clam
head:
  architecture: classic-mil
  hidden: [128]
  dropout: 0
training:
  learning_rate: 0.001
  weight_decay: 0.0001
