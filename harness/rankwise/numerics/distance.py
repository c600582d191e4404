"""The size of a tensor, and of the difference between two, where NaN and infinity may occur."""

import math

import torch

# Masks use a dtype's lowest value for minus infinity, and dtypes differ in what that is.
_AS_GOOD_AS_INFINITE = 1e30


def as_real(values: torch.Tensor, *, double: bool = False) -> torch.Tensor:
    """The same numbers, in float32 or in float64, whichever holds them."""
    if values.is_complex():
        values = torch.view_as_real(values)
    exact = not values.is_floating_point() or values.dtype == torch.float64
    return values.to(torch.float64 if double or exact else torch.float32)


def magnitude(values: torch.Tensor) -> float:
    """The Euclidean norm of the finite elements."""
    norm = float(torch.linalg.vector_norm(values))
    return norm if math.isfinite(norm) else float(torch.linalg.vector_norm(finite(values.double())))


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The norm of the difference. It is infinite unless their NaNs and infinities match."""
    norm = float(torch.linalg.vector_norm(ours - theirs))
    if math.isfinite(norm):
        return norm
    ours, theirs = _saturated(ours), _saturated(theirs)
    alike = (ours == theirs) | (ours.isnan() & theirs.isnan())
    norm = float(torch.linalg.vector_norm(torch.where(alike, 0, ours - theirs)))
    return math.inf if math.isnan(norm) else norm


def finite(values: torch.Tensor) -> torch.Tensor:
    """With zeros in place of NaN and infinity."""
    if math.isfinite(float(torch.linalg.vector_norm(values))):
        return values
    return torch.where(values.abs() < _AS_GOOD_AS_INFINITE, values, 0)


def _saturated(values: torch.Tensor) -> torch.Tensor:
    values = values.double()
    return torch.where(values.abs() < _AS_GOOD_AS_INFINITE, values, values * math.inf)
