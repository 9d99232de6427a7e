"""The Muon optimiser of Jordan et al., for convolutions too, which torch's own does not take."""

import torch

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # Steps of this size let it share AdamW's learning rates.


class Muon(torch.optim.AdamW):
    """Steps each weight matrix along its orthogonalised momentum. Vectors are left to AdamW."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.ndim < 2 or weight.grad is None:
                    continue
                momentum = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                self.state[weight].setdefault(
                    "step", torch.zeros(())
                )  # AdamW loads no state without.
                momentum.lerp_(weight.grad, 1 - group["betas"][0])
                update = _orthogonal(weight.grad.lerp(momentum, group["betas"][0]).flatten(1))
                size = group["lr"] * _ADAMW_RMS * max(update.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=size)
                weight.grad = None
        super().step()


def _orthogonal(matrix: torch.Tensor) -> torch.Tensor:
    """Return roughly the nearest matrix whose singular values are all 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    first, second, third = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = first * matrix + (second * gram + third * gram @ gram) @ matrix
    return matrix
