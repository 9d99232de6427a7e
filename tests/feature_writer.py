"""Feature files, laid out as the source code of STAMP, TRIDENT and CLAM writes them."""

import h5py
import numpy as np
import torch


def grid(count, side):
    return side * np.stack(np.divmod(np.arange(count), 7)[::-1], axis=1)


def stamp(file, features, encoder="uni", tile_um=128.0):
    with h5py.File(file, "w") as h5:
        h5["coords"], h5["feats"] = grid(len(features), tile_um), features.astype(np.float16)
        h5.attrs.update(stamp_version="2.4.0", extractor=encoder, unit="um", feat_type="tile")
        h5.attrs.update(tile_size_um=tile_um, tile_size_px=224)
    return file


def clam(file, features):
    with h5py.File(file, "w") as h5:
        for name, array in {"features": features, "coords": grid(len(features), 512)}.items():
            rest = array.shape[1:]
            h5.create_dataset(name, data=array, chunks=(1, *rest), maxshape=(None, *rest))
    return file


def trident(file, features, encoder="uni_v1"):
    with h5py.File(clam(file, features), "a") as h5:
        h5["features"].attrs.update(name=file.stem, **{"encoder": encoder} if encoder else {})
        h5["coords"].attrs.update(patch_size=256, patch_size_level0=512)
        h5["coords"].attrs.update(level0_magnification=40, target_magnification=20)
    return file


def pt(file, content, **options):
    torch.save(content, file, **options)
    return file


def npy(file, array):
    np.save(file, array)
    return file
