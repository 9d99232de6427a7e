"""The CT paper's path on library defaults, for timing beside ours.

SimpleITK → .nii.gz → MONAI Orientation and Spacing → PNG slices → eager float32 networks →
GPyTorch. It takes its weights, window, image size and number of slices from one of our models.
"""

import io
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import cv2
import gpytorch
import numpy as np
import SimpleITK
import timm
import torch
from monai import transforms
from safetensors.torch import load_file

VIEWS = {"axial": 2, "coronal": 1, "sagittal": 0}
# The paper's held-out part would be about this size. The values do not affect the time.
FUSION_PATIENTS = 225


class Process(gpytorch.models.ExactGP):
    def __init__(self) -> None:
        scores = torch.rand(FUSION_PATIENTS, 3, generator=torch.Generator().manual_seed(0))
        super().__init__(scores, scores.mean(1).round(), gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.RBFKernel()

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def eager(network: torch.nn.Module, shape: tuple[int, ...]) -> Callable:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network.to(device)
    return lambda batch: network(batch.to(device)).cpu()


def in_openvino(network: torch.nn.Module, shape: tuple[int, ...]) -> Callable:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    graph = openvino.convert_model(network, example_input=torch.zeros(shape), input=[shape])
    compiled = openvino.compile_model(graph, "CPU")
    return lambda batch: torch.from_numpy(compiled(batch.numpy())[0])


def in_onnxruntime(network: torch.nn.Module, shape: tuple[int, ...]) -> Callable:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    graph = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.zeros(shape),), graph, input_names=["x"], dynamo=False)
    session = onnxruntime.InferenceSession(graph.getvalue())
    return lambda batch: torch.from_numpy(session.run(None, {"x": batch.numpy()})[0])


ENGINES = {"eager": eager, "openvino": in_openvino, "onnxruntime": in_onnxruntime}


class PlainStack:
    def __init__(self, model: Path, engine: str = "eager") -> None:
        recipe = json.loads((model / "model.json").read_bytes())["recipe"]
        self.ct, self.process, self.networks = recipe["ct"], Process().eval(), {}
        shape = (self.ct["slices_per_axis"], 3, self.ct["image_px"], self.ct["image_px"])
        for view in VIEWS:
            weights = load_file(model / f"{view}-1.encoder.safetensors")
            self.mean, self.std = weights.pop("mean"), weights.pop("std")
            network = timm.create_model(recipe["network"]["name"], num_classes=1)
            own = {name.removeprefix("backbone."): value for name, value in weights.items()}
            network.load_state_dict(own, strict=False)
            head = load_file(model / f"{view}-1.head.safetensors")
            network.get_classifier().load_state_dict(
                {"weight": head["score.weight"], "bias": head["score.bias"]}
            )
            self.networks[view] = ENGINES[engine](network.eval(), shape)

    def convert_and_slice(self, series: Path, work: Path) -> None:
        """Write a folder of one DICOM series as PNG files."""
        reader = SimpleITK.ImageSeriesReader()
        reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(series)))
        SimpleITK.WriteImage(reader.Execute(), str(work / "study.nii.gz"))
        volume = transforms.Compose(
            [
                transforms.LoadImage(ensure_channel_first=True),
                transforms.Orientation("LPS", labels=None),
                transforms.Spacing(1.0),
                transforms.ScaleIntensityRange(*self.ct["window_hu"], 0, 255, clip=True),
            ]
        )(work / "study.nii.gz")[0].numpy()
        count, size = self.ct["slices_per_axis"], (self.ct["image_px"],) * 2
        for view, axis in VIEWS.items():
            for number in range(count):
                index = int((number + 0.5) * volume.shape[axis] / count)
                plane = np.moveaxis(volume, axis, 0)[index].T.astype(np.uint8)
                cv2.imwrite(str(work / f"{view}-{number}.png"), cv2.resize(plane, size))

    def predict(self, series: Path) -> float:
        """Return the fused score of a folder of one DICOM series."""
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            self.convert_and_slice(series, Path(folder))
            scores = []
            for view, network in self.networks.items():
                images = [cv2.imread(str(file)) for file in Path(folder).glob(f"{view}-*.png")]
                batch = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()
                scores.append(network((batch - self.mean) / self.std).sigmoid().mean())
            return self.process(torch.stack(scores)[None]).mean.item()


if __name__ == "__main__":
    print(PlainStack(Path(sys.argv[1])).predict(Path(sys.argv[2])))
