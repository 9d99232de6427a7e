"""Time slide to probability beside OpenSlide and LazySlide, on the same tiles and weights.

    python benchmarks/slides.py TILES [--lazyslide PYTHON] [--network NAME] [--side-px N]

TILES is a folder of real tiles with a `cohort.csv`. They make a JPEG pyramid of 50,000 × 50,000 px
and briefly train the default slide recipe; both are kept for the next run. PYTHON is an
interpreter that has LazySlide and can import mmrnet's dependencies.

Each side runs in its own process, and is timed after one small pass that loads its network.
mmrnet finds its tiles itself. The others are handed their positions, which saves them finding
tissue, ink and blur, and run the same encoder in eager float32, channels last, 32 tiles at a time.
LazySlide is on its defaults, which read tiles in the main process.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from wsi_bridge.geometry import TileGeometry

MPP, PATCH_PX, JPEG_PX, BATCH = 0.5, 512, 256, 32
BRIEF_TRAINING = {
    "slide.max_tiles": 2,
    "slide.ready_cut.mpp": 1,
    "slide.ready_cut.stain": "macenko",
}
SIDES = {
    "mmrnet": "mmrnet",
    "openslide": "OpenSlide tile by tile, Macenko for each tile",
    "lazyslide": "LazySlide, no stain normalisation",
}


def write_pyramid(tiles: Path, target: Path, side_px: int) -> None:
    """Write a disc of real tiles on glass, with levels 4x apart as an Aperio scanner does."""
    import imagecodecs
    import tifffile

    files = sorted(tiles.rglob("*.jpg"))[::6]
    patches = [cv2.resize(cv2.imread(str(file))[..., ::-1], (PATCH_PX,) * 2) for file in files]
    patches.append(np.full_like(patches[0], 240))
    across = -(-side_px // PATCH_PX)
    choice = np.random.default_rng(0).integers(len(files), size=(across, across))
    choice[np.hypot(*(np.indices(choice.shape) - across / 2)) > 0.45 * across] = len(files)

    def jpegs(factor: int) -> Iterator[bytes]:
        px = PATCH_PX // factor
        small = np.stack([cv2.resize(p, (px, px), interpolation=cv2.INTER_AREA) for p in patches])
        step, made = max(1, JPEG_PX // px), {}
        padded = np.pad(choice, (0, step), constant_values=len(files))
        for y, x in product(range(0, side_px // factor, JPEG_PX), repeat=2):
            block = padded[y // px :, x // px :][:step, :step]
            if (key := (block.tobytes(), y % px, x % px)) not in made:
                mosaic = small[block].swapaxes(1, 2).reshape(step * px, step * px, 3)
                tile = np.ascontiguousarray(mosaic[y % px :, x % px :][:JPEG_PX, :JPEG_PX])
                made[key] = imagecodecs.jpeg8_encode(tile, level=80)
            yield made[key]

    with tifffile.TiffWriter(target, bigtiff=True) as tiff:
        for factor in (1, 4, 16):
            tiff.write(
                jpegs(factor),
                shape=(side_px // factor, side_px // factor, 3),
                dtype="u1",
                tile=(JPEG_PX, JPEG_PX),
                compression="jpeg",
                description=f"Aperio Image Library\r\n|AppMag = 20|MPP = {MPP}",
                metadata=None,
            )


def macenko(tile: np.ndarray) -> np.ndarray:
    """Fit and normalise one tile, in the usual NumPy way."""
    from wsi_bridge.stain import REFERENCE_AMOUNTS, REFERENCE_STAINS

    density = -np.log((tile.reshape(-1, 3) + 1.0) / 240)
    stained = density[(density > 0.15).all(axis=1)]
    plane = np.linalg.eigh(np.cov(stained.T))[1][:, 1:]
    plane *= np.sign(plane[:, 1].sum())
    projected = stained @ plane
    angles = np.percentile(np.arctan2(projected[:, 1], projected[:, 0]), [1, 99])
    stains = plane @ np.array([np.cos(angles), np.sin(angles)])
    amounts = np.linalg.lstsq(stains[:, np.argsort(-stains[0])], density.T)[0]
    amounts *= (REFERENCE_AMOUNTS / np.percentile(amounts, 99, axis=1))[:, None]
    pixels = 240 * np.exp(-REFERENCE_STAINS @ amounts)
    return pixels.clip(0, 255).T.reshape(tile.shape).astype(np.uint8)


def with_openslide(slide: Path, tiles_at: TileGeometry, px: int, encode: Callable) -> np.ndarray:
    import openslide

    with openslide.OpenSlide(slide) as reader:
        tiles = []
        for x, y, side in np.column_stack(tiles_at[1:3]).astype(int).tolist():
            tile = macenko(np.array(reader.read_region((x, y), 0, (side, side)).convert("RGB")))
            tiles.append(cv2.resize(tile, (px, px), interpolation=cv2.INTER_AREA))
    starts = range(0, len(tiles), BATCH)
    return np.concatenate([encode(np.stack(tiles[i : i + BATCH])) for i in starts])


def with_lazyslide(slide: Path, tiles_at: TileGeometry, px: int, encode: Callable) -> np.ndarray:
    import lazyslide
    import wsidata

    wsi = wsidata.open_wsi(slide, store=None, attach_thumbnail=False)
    spec = wsidata.TileSpec.from_wsidata(wsi, px, mpp=MPP * tiles_at.sides_px[0] / px)
    wsidata.io.add_tiles(
        wsi, "tiles", tiles_at.corners_xy.astype(int), spec, np.zeros(len(tiles_at.files), int)
    )
    return lazyslide.tl.feature_extraction(
        wsi, encode, transform=np.array, batch_size=BATCH, pbar=False, return_features=True
    )


def measure(side: str, slide: Path, folder: Path) -> dict[str, float]:
    """Time one side in this process."""
    import resource

    import torch

    import mmrnet
    from mmrnet.gpus import best_device
    from mmrnet.model.encoder import load_encoder
    from mmrnet.model.folder import weight_names
    from mmrnet.model.head_factory import load_head
    from mmrnet.model.recipe import load_recipe
    from wsi_bridge.modality import SLIDES

    model = mmrnet.load_model(folder)
    # Training read two tiles of each patient; prediction takes the default recipe's sample.
    model.preprocessor = SLIDES.preprocessor(load_recipe(SLIDES.default_recipe), None)
    start = time.perf_counter()
    preprocessed = model.preprocessor.preprocess(model.finder.find(slide, {})[0])
    facts = {"tiles": len(preprocessed.pixels), "prepare_s": time.perf_counter() - start}

    first_few = TileGeometry(*(part[:4] for part in preprocessed.geometry))
    if side == "mmrnet":
        model.score([replace(preprocessed, pixels=preprocessed.pixels[:4], geometry=first_few)])
        start = time.perf_counter()
        model.result(str(slide), [preprocessed], model.score([preprocessed]))
        facts["call_s"] = time.perf_counter() - start
        start = time.perf_counter()
        score = model.predict(slide)[0].views["tiles"]
    else:
        names = [weight_names("tiles", k, frozen=True) for k in range(model.recipe.split.folds)]
        encoder = load_encoder(model.folder / names[0][0]).to(best_device())
        heads = [load_head(model.recipe, model.folder / name) for _, name in names]

        @torch.inference_mode()
        def encode(tiles: np.ndarray) -> torch.Tensor:
            return encoder(torch.as_tensor(tiles).to(best_device())).cpu()

        run = with_openslide if side == "openslide" else with_lazyslide
        px = model.preprocessor.image_shape[0]
        run(slide, first_few, px, encode)
        start = time.perf_counter()
        features = run(slide, preprocessed.geometry, px, encode)
        score = np.mean([head.view_score(head.image_logits(features)) for head in heads])
        model.manifest.decision.probability(np.array([[score]]))
    return {
        "seconds": time.perf_counter() - start,
        "gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "score": float(score),
        **facts,
    }


def train(tiles: Path, run: Path, network: str | None) -> None:
    header, *rows = (tiles / "cohort.csv").read_text().splitlines()
    cells = [row.split(",") for row in rows[::4]]
    lines = [f"{id_},{(tiles / path).resolve()},{','.join(rest)}" for id_, path, *rest in cells]
    cohort = run.with_name("cohort.csv")
    cohort.write_text("\n".join([header, *lines]))
    settings = BRIEF_TRAINING | ({"network.name": network} if network else {})
    changes = [f"--set={key}={value}" for key, value in settings.items()]
    command = ["-m", "mmrnet", "train", cohort, "--out", run, "--recipe", "slide-msi", *changes]
    subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiles", type=Path)
    parser.add_argument("--lazyslide", type=Path, metavar="PYTHON")
    parser.add_argument("--network", help="a timm name; the default is the default recipe's")
    parser.add_argument("--side-px", type=int, default=50_000)
    parser.add_argument("--work", type=Path, default=Path("build/slide-benchmark"))
    parser.add_argument("--only", choices=[*SIDES, "slide"], help="do one step, in this process")
    options = parser.parse_args()
    slide, run = (
        options.work / f"{options.side_px}.svs",
        options.work / (options.network or "default"),
    )

    def step(name: str, python: Path | str = sys.executable) -> str:
        source = {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
        command = [python, __file__, *sys.argv[1:], "--only", name]
        return subprocess.check_output(command, env=os.environ | source, text=True)

    if options.only == "slide":
        from mmrnet.storage import atomic_write

        with atomic_write(slide) as draft:
            return write_pyramid(options.tiles, draft, options.side_px)
    if options.only:
        return print(json.dumps(measure(options.only, slide, run)))
    if not slide.exists():
        step("slide")
    if not (run / "model").exists():
        train(options.tiles, run, options.network)

    pythons = {"mmrnet": sys.executable, "openslide": sys.executable}
    pythons |= {"lazyslide": options.lazyslide} if options.lazyslide else {}
    results = {side: json.loads(step(side, pythons[side]).splitlines()[-1]) for side in pythons}
    ours = results["mmrnet"]
    network = json.loads((run / "model" / "model.json").read_bytes())["recipe"]["network"]["name"]
    print(f"{options.side_px:,} px a side; {ours['tiles']} tiles; {network}\n")
    print("| | Slide to probability | mmrnet is faster by | Peak memory | Score |")
    print("|---|---|---|---|---|")
    for side, one in results.items():
        cells = f"{one['seconds']:.1f} s | {one['seconds'] / ours['seconds']:.2f}x"
        print(f"| {SIDES[side]} | {cells} | {one['gb']:.1f} GB | {one['score']:.3f} |")
    print(f"\nFrom the sampled tiles to the call: {ours['call_s']:.2f} s.")
    print(f"Finding, reading and normalising tiles take {ours['prepare_s']:.1f} s of our time.")
    return None


if __name__ == "__main__":
    main()
