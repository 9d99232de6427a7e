# Bioptimus's H-optimus-0, at the scale that its model card gives.
extends: slide-uni
network:
  name: h_optimus_0
slide:
  tile_px: 224
  features:
    encoder: h-optimus-0
