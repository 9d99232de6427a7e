"""The one scorer: from a patient's bags, through each fold's networks, to each view's score."""

import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mmrnet.hardware import RuntimeName
from mmrnet.inference.runtime import NoEncoder, Runtime, open_runtime
from mmrnet.inference.saved_encoder import SavedEncoder
from mmrnet.model.cases import Bag
from mmrnet.model.domain_gate import FeatureMoments, feature_moments
from mmrnet.model.folder import int8_name, weight_names
from mmrnet.model.head_factory import load_head
from mmrnet.model.recipe import Recipe
from mmrnet.model.saved_head import SavedHead

if TYPE_CHECKING:
    from mmrnet.model.bag_head import BagHead


class Scores(NamedTuple):
    """For each view: its score, its feature moments, and each image's score from 0 to 1."""

    views: dict[str, float]
    moments: FeatureMoments
    images: dict[str, np.ndarray]
    runtime: RuntimeName = "torch"


class Scorer:
    """Runs every fold's network of each view, and averages them. Threads take turns."""

    def __init__(
        self,
        files: Mapping[str, Path],
        checksums: Mapping[str, str],
        recipe: Recipe,
        image_shape: tuple[int, int, int],
        runtime: RuntimeName,
        approved: Collection[str],
    ) -> None:
        def saved(name: str) -> SavedEncoder:
            return SavedEncoder(
                weights=files[name],
                int8=files.get(int8_name(name)),
                checksum=checksums[name] + checksums.get(int8_name(name), ""),
                image_shape=image_shape,
            )

        def opened(name: str, runtime: RuntimeName) -> Runtime:
            if recipe.network.precomputed:
                return NoEncoder()
            return open_runtime(saved(name), runtime, approved)

        self._recipe, self._turn, self._asked = recipe, threading.Lock(), runtime
        self._runtime, self._approved = cache(opened), approved
        self._module = cache(lambda name: saved(name).load())
        self._head = cache(lambda name: load_head(recipe, files[name]))

    def score(
        self, bags: Sequence[Mapping[str, Bag]], fold: int | None = None, *, exact: bool = False
    ) -> Scores:
        """Score the bags of one patient's cases together, by one fold's networks or by all.

        `exact` asks for float32, whatever the scorer's own runtime is.
        """
        is_fast = self._asked == "auto" or self._asked in self._approved
        runtime = "float32" if exact and is_fast else self._asked
        views, images = {}, {}
        moments: dict[str, np.ndarray] = {}
        with self._turn:
            for view in [view for view in bags[0] if all(view in one for one in bags)]:
                own, folds = [one[view] for one in bags], []
                for encoder, heads in self._networks(view, fold).items():
                    run = self._runtime(encoder, runtime)
                    features = np.concatenate([run(bag.images) for bag in own])
                    moments.setdefault(view, feature_moments(features))
                    folds += [head.scores(features, own) for head in heads]
                means = np.mean(folds, axis=0)
                views[view], images[view] = float(means[0]), means[1:]
        return Scores(views, moments, images, run.name)

    def start(self, views: Sequence[str]) -> RuntimeName:
        """Make every network ready to run, and return the name of the runtime."""
        with self._turn:
            runtimes = [
                self._runtime(one, self._asked) for view in views for one in self._networks(view)
            ]
        return runtimes[0].name

    def maps(self, view: str, images: np.ndarray) -> np.ndarray:
        """Return the class activation maps (n, height, width) of some of a view's images."""
        from mmrnet.inference.activation_maps import activation_maps

        with self._turn:
            networks = self._networks(view).items()
            maps = [activation_maps(self._module(name), heads, images) for name, heads in networks]
        return np.mean(maps, axis=0)

    def _networks(
        self, view: str, only: int | None = None
    ) -> dict[str, list["SavedHead | BagHead"]]:
        """Return the heads on each encoder: one, or every fold's on a frozen one."""
        networks = defaultdict(list)
        for fold in range(self._recipe.split.folds) if only is None else [only]:
            encoder, head = weight_names(view, fold, frozen=self._recipe.network.frozen)
            networks[encoder].append(self._head(head))
        return networks
