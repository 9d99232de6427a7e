"""Exact Gaussian-process regression, on GPyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import gpytorch
import numpy as np
import torch

# Shorter than this, on inputs from 0 to 1, a learned kernel follows single patients.
MIN_LEARNED_LENGTH_SCALE = 0.25
QUERIES_AT_ONCE = 512
_SHAPES = {
    "squared-exponential": gpytorch.kernels.RBFKernel,
    "exponential": partial(gpytorch.kernels.MaternKernel, nu=0.5),
    "matern-3/2": partial(gpytorch.kernels.MaternKernel, nu=1.5),
    "matern-5/2": partial(gpytorch.kernels.MaternKernel, nu=2.5),
}


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """A covariance of height `signal`, plus `noise` on each observation.

    The squared exponential is k(a, b) = signal × exp(−|a − b|² / (2 length_scale²)).
    """

    name: str
    length_scale: float
    signal: float
    noise: float


class _Process(gpytorch.models.ExactGP):
    def __init__(self, x: np.ndarray, y: np.ndarray, kernel: Kernel, shortest: float = 0) -> None:
        floor = gpytorch.constraints.GreaterThan
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=floor(1e-4))
        super().__init__(_tensor(x), _tensor(y), likelihood)
        self.covariance = gpytorch.kernels.ScaleKernel(
            _SHAPES[kernel.name](lengthscale_constraint=floor(shortest)),
            outputscale_constraint=gpytorch.constraints.Interval(0, 16),
        )
        self.double()
        # As tensors, because GPyTorch passes a Python float through float32.
        self.covariance.base_kernel.lengthscale = _tensor(kernel.length_scale)
        self.covariance.outputscale = _tensor(kernel.signal)
        self.likelihood.noise = _tensor(kernel.noise)

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.covariance(x))


def fit_kernel(
    x: np.ndarray, y: np.ndarray, *, length_scale: float | None, name: str = "squared-exponential"
) -> Kernel:
    """Maximise the marginal likelihood of zero-mean `y` at `x` (points, dimensions).

    With `length_scale=None`, that is learned too.
    """
    start = Kernel(
        name=name, length_scale=length_scale or 1, signal=0.05, noise=float(y.var()) + 1e-3
    )
    process = _Process(x, y, start, 0 if length_scale else MIN_LEARNED_LENGTH_SCALE)
    process.covariance.base_kernel.raw_lengthscale.requires_grad = length_scale is None
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(process.likelihood, process)
    optimizer = torch.optim.LBFGS(
        [weight for weight in process.parameters() if weight.requires_grad],
        max_iter=15,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = -evidence(process(*process.train_inputs), process.train_targets)
        value.backward()
        return value

    with _exact():
        optimizer.step(loss)
    return Kernel(
        name=name,
        length_scale=process.covariance.base_kernel.lengthscale.item(),
        signal=process.covariance.outputscale.item(),
        noise=process.likelihood.noise.item(),
    )


def posterior(
    x: np.ndarray, y: np.ndarray, kernel: Kernel, queries: np.ndarray, *, variance: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the latent function's posterior mean and variance at each query.

    With `variance=False`, which is much quicker, the variances are zero.
    """
    process = _Process(x, y, kernel).eval()
    with (
        _exact(),
        torch.no_grad(),
        gpytorch.settings.debug(False),
        gpytorch.settings.skip_posterior_variances(not variance),
    ):
        means, variances = [], []
        for part in _tensor(queries).split(QUERIES_AT_ONCE):
            normal = process(part)
            means.append(normal.mean)
            variances.append(normal.lazy_covariance_matrix.diagonal().double().clamp(min=0))
    return torch.cat(means).numpy(), torch.cat(variances).numpy()


def _tensor(values: np.ndarray | float) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)


@contextmanager
def _exact() -> Iterator[None]:
    """Keep to Cholesky: past 800 points GPyTorch would turn to random approximations."""
    with (
        gpytorch.settings.fast_computations(False, False, False),
        gpytorch.settings.max_cholesky_size(10**9),
    ):
        yield
