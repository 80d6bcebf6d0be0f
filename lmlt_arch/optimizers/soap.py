"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight's gradient statistics.

On networks this small, its matrices cost little beside the step, and it needs far fewer iterations.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lmlt_arch.common.registry import register

MAX_SIDE = 1024  # a longer side of a weight is not rotated
REFRESH = 10  # steps between two eigendecompositions


@register
class SOAP(torch.optim.Optimizer):
    def __init__(
        self, params: Any, lr: float, betas: Sequence[float] = (0.95, 0.99), eps: float = 1e-8
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas) or not eps > 0:
            raise ValueError("betas must be two numbers from 0 to below 1, and eps above 0")
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        if closure is not None:
            raise ValueError("SOAP takes no closure")
        for group in self.param_groups:
            alike = defaultdict(list)  # every block has the same shapes, so they go as one batch
            for weight in group["params"]:
                alike[weight.shape].append(weight)
            for weights in alike.values():
                if any(weight.grad is not None for weight in weights):
                    self._update(weights, group)

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        shape = weights[0].shape
        state = self.state[weights[0]]
        first, second = group["betas"]
        gradient = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
        gradient = gradient.reshape(len(weights), shape[0] if len(shape) > 1 else 1, -1)
        if not state:
            state |= {"step": 0} | {key: torch.zeros_like(gradient) for key in ("mean", "square")}
        state["step"] += 1
        step = state["step"]
        for side, rows in (("left", gradient), ("right", gradient.mT)):
            if len(shape) > 1 and 1 < rows.shape[1] <= MAX_SIDE:
                spread = rows @ rows.mT
                state[side] = spread.lerp_(state.get(side, spread), second)
                if step <= REFRESH or step % REFRESH == 0:
                    # Sorted by eigenvalue, so that `square` keeps its meaning.
                    basis = torch.linalg.eigh(spread.double().nan_to_num(0, 0, 0)).eigenvectors
                    state[f"{side}_basis"] = basis.to(gradient.dtype)

        def rotated(x: Tensor, back: bool = False) -> Tensor:
            left = state.get("left_basis")
            if left is not None:
                x = (left if back else left.mT) @ x
            right = state.get("right_basis")
            if right is not None:
                x = x @ (right.mT if back else right)
            return x

        mean = rotated(state["mean"].lerp_(gradient, 1 - first)) / (1 - first**step)
        square = state["square"].lerp_(rotated(gradient).square(), 1 - second) / (1 - second**step)
        # Just after a change of basis, a direction may have a mean and no history yet.
        direction = (mean / (square.sqrt() + group["eps"])).clamp(-1, 1)
        changes = rotated(direction, back=True).reshape(len(weights), *shape)
        torch._foreach_add_(weights, changes.unbind(), alpha=-group["lr"])
