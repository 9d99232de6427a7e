# Ours, and the default for feature files. Its head is solved exactly, without epochs.
modality: slide
network:
  precomputed: true
  frozen: true
head:
  penalty: 0.3
  quadratic_share: 0.15
split:
  folds: 5
