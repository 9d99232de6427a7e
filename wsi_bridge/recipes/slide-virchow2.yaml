# Paige's Virchow2, on tiles of 224 px at 20x.
extends: slide-uni
network:
  name: virchow2
slide:
  tile_px: 224
  features:
    encoder: virchow2
