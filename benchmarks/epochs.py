"""An epoch of our trainer, and of an eager float32 loop over PNG files. Both load and augment."""

import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import subjects
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import mmrnet
from mmrnet.ct.modality import CT
from mmrnet.execution import Pool
from mmrnet.gpus import best_device
from mmrnet.progress import silent
from mmrnet.tables import Fold, read_cohort
from mmrnet.training.device import half_precision
from mmrnet.training.networks import Networks
from mmrnet.training.readings import Readings
from mmrnet.workflows.preprocessing import preprocess_cohort

DEVICE = best_device()
ON_GPU = DEVICE.type == "cuda"
# The paper's size on a GPU. The first epochs, in which it compiles, are not timed.
PATIENTS, IMAGES_EACH, BATCH, WARM_EPOCHS = (900, 32, 128, 2) if ON_GPU else (24, 4, 32, 1)


class _EnoughError(Exception):
    pass


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def our_epoch(networks: Networks, folder: Path) -> float:
    fold = Fold(fit=np.arange(PATIENTS), held_out=np.arange(PATIENTS // 6))
    steps, ends = networks.steps(fold) // networks.recipe.training.epochs, []

    def on_step(step: int) -> None:
        if step % steps == 0:
            ends.append(now())
        if len(ends) > WARM_EPOCHS:
            raise _EnoughError

    options = {"folder": folder, "checkpoint": folder / "checkpoint", "seed": 0}
    try:
        networks.train("axial", 0, fold, [], on_step=on_step, on_moments=print, **options)
    except _EnoughError:
        return ends[-1] - ends[-2]
    raise RuntimeError("the recipe has too few epochs")


def plain_epoch(networks: Networks, folder: Path) -> float:
    rng = np.random.default_rng(0)
    for patient, (case, *_) in enumerate(networks.images):
        (own := folder / "png" / str(networks.labels[patient])).mkdir(parents=True, exist_ok=True)
        for n, image in enumerate(
            networks.preprocessor.draw(case.open(), "axial", IMAGES_EACH, rng)
        ):
            cv2.imwrite(str(own / f"{patient}-{n}.png"), image)
    changes = [
        transforms.RandomAffine(10, (0.05, 0.05), (0.9, 1.1)),
        transforms.ColorJitter(0.05, 0.1),
        transforms.ToTensor(),
        transforms.Normalize(0.45, 0.225),
    ]
    images = ImageFolder(folder / "png", transforms.Compose(changes))
    batches = DataLoader(images, BATCH, shuffle=True, num_workers=8 * ON_GPU)
    network = timm.create_model("resnet101", num_classes=2).to(DEVICE)
    optimizer, ends = torch.optim.SGD(network.parameters(), 0.001, 0.9, weight_decay=0.005), []
    for _ in range(2):
        for inputs, labels in batches:
            logits = network(inputs.to(DEVICE))
            torch.nn.functional.cross_entropy(logits, labels.to(DEVICE)).backward()
            optimizer.step()
            optimizer.zero_grad()
        ends.append(now())
    return ends[1] - ends[0]


def time_epochs(work: Path) -> tuple[float, float, str]:
    """Return the plain loop's seconds, ours, and what was run. Ours also takes a held-out loss."""
    sizes = {"training.images_per_patient": IMAGES_EACH, "training.batch_size": BATCH}
    recipe = mmrnet.load_recipe("mmrnet", {"network.pretrained": False, **sizes})
    preprocessor, cohort = CT.preprocessor(recipe, None), read_cohort(subjects.phantom_cohort(work))
    with Pool() as pool, tempfile.TemporaryDirectory() as name:
        usable = preprocess_cohort(
            cohort.patients, CT.finder(recipe), preprocessor, pool=pool, progress=silent
        )
        chosen = np.resize(np.arange(len(usable.patients)), PATIENTS)
        readings = Readings(
            preprocessor=preprocessor,
            images=[usable.images[index] for index in chosen],
            patients=range(PATIENTS),
            refusals={},
        )
        networks = Networks(
            recipe,
            readings,
            np.array([usable.patients[index].label for index in chosen]),
            strata=[""] * PATIENTS,
            sites=[""] * PATIENTS,
            work=Path(name),
            pool=pool,
            progress=silent,
        )
        times = plain_epoch(networks, Path(name)), our_epoch(networks, Path(name))
    precision = str(half_precision(DEVICE) or torch.float32).removeprefix("torch.")
    return *times, f"{PATIENTS * IMAGES_EACH} images on {DEVICE.type}; ours in {precision}"
