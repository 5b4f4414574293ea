"""The update rules. Each changes one tensor in place, by steps whose RMS is about `rate`."""

lazy import torch

_MOMENTUM, _SQUARE_DECAY = 0.9, 0.99
_EPSILON = 1e-20
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_ITERATIONS = 4
_MUON_STEP_RMS = 0.2
"""About that of Adam, so that one learning rate serves both."""


class Adam:
    def __init__(self, weights: torch.Tensor) -> None:
        self._weights, self._step_count = weights, 0
        self._mean, self._square = torch.zeros_like(weights), torch.zeros_like(weights)

    def apply_gradient(self, gradient: torch.Tensor, rate: float) -> None:
        self._step_count += 1
        self._mean.lerp_(gradient, 1 - _MOMENTUM)
        self._square.lerp_(gradient.square(), 1 - _SQUARE_DECAY)
        rate *= (1 - _SQUARE_DECAY**self._step_count) ** 0.5 / (1 - _MOMENTUM**self._step_count)
        self._weights.addcdiv_(self._mean, (self._square + _EPSILON).sqrt_(), value=-rate)


class Muon:
    """Momentum, orthogonalized for each matrix of a stack (Jordan and others 2024).

    `torch.optim.Muon` computes in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, weights: torch.Tensor) -> None:
        self._weights, self._momentum = weights, torch.zeros_like(weights)

    def apply_gradient(self, gradient: torch.Tensor, rate: float) -> None:
        self._momentum.mul_(_MOMENTUM).add_(gradient)
        step, weights = gradient.add(self._momentum, alpha=_MOMENTUM), self._weights
        if step.shape[1] > step.shape[2]:
            step, weights = step.mT, weights.mT
        step = step / (torch.linalg.matrix_norm(step, keepdim=True) + _EPSILON)
        linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
        for _ in range(_NEWTON_SCHULZ_ITERATIONS):
            gram = step @ step.mT
            step = step.baddbmm(
                gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), step, beta=linear
            )
        weights.sub_(step, alpha=rate * _MUON_STEP_RMS * step.shape[2] ** 0.5)


class RowwiseAdaGrad:
    """One accumulator for each row. A step costs time only for the rows that it touches."""

    def __init__(self, weights: torch.Tensor, penalty: float) -> None:
        self._weights, self._penalty = weights, penalty
        self._squares = torch.full_like(weights[:, :1], _EPSILON)

    def apply_gradient(self, rows: torch.Tensor, gradient: torch.Tensor, rate: float) -> None:
        """Apply each row of `gradient` to the row of that index in `rows`, which may repeat."""
        rows, inverse = rows.unique(return_inverse=True)
        total = gradient.new_zeros(len(rows), gradient.shape[1]).index_add_(0, inverse, gradient)
        squares = self._squares.index_select(0, rows) + total.square().mean(1, keepdim=True)
        self._squares.index_copy_(0, rows, squares)
        updated = self._weights.index_select(0, rows).mul_(max(1 - rate * self._penalty, 0))
        self._weights.index_copy_(0, rows, updated.addcmul_(total, squares.rsqrt(), value=-rate))
