# Prov-GigaPath's tile encoder. Its makers keep the middle 224 px of a tile of 256 px,
# so a tile of 224 px has the same scale and field of view.
extends: slide-uni
network:
  name: prov_gigapath
slide:
  tile_px: 224
  features:
    encoder: gigapath
