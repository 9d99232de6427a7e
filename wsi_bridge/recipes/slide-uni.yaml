# The Mahmood Lab's UNI, which takes tiles of 256 px at 20x, resized to 224 px.
# The recipes of the other foundation models extend this one.
extends: slide-features
network:
  name: uni
  precomputed: false
slide:
  mpp: 0.5
  tile_px: 256
  image_px: 224
  stain: none
  features:
    encoder: uni
