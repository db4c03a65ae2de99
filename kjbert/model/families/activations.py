"""The activations that a family's pooler may end in."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Activation(NamedTuple):
    """An activation in NumPy, for fitting a head on the encoder's frozen output."""

    name: str  # in Keras
    function: Callable[[np.ndarray], np.ndarray]
    # An input around which it is almost linear. It is kept low, as dropout's noise grows with it.
    linear_at: float


def _gelu(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return x * ndtr(x)


TANH = Activation("tanh", np.tanh, 0.0)
RELU = Activation("relu", lambda x: np.maximum(x, 0), 0.5)
GELU = Activation("gelu", _gelu, 0.5)  # the erf form
