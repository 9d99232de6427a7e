# "Kernel Attention Transformer for Histopathology Whole Slide Image Analysis and Assistant Cancer
# Diagnosis"
extends: slide-clam
head:
  architecture: kat
  hidden: [256]
training:
  batch_size: 1024
  weight_decay: 0
