# Finds the tumour, and reads three axes through it and its radiomic features. It needs no GPU.
# Some development patients must have a mask or a point, from which the locator learns.
modality: ct
network:
  name: resnet18.a1_in1k
  frozen: true
  features: stages
head:
  penalty: 1
split:
  folds: 5
precision: float32
ct:
  focus: tumour
  image_px: 96
  slices_per_axis: 8
  tumour:
    turn: true
    radiomics: true
