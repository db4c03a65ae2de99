"""Fine-tune BERT on CPUs. The names in `__all__` are the whole public Python API."""

from typing import TYPE_CHECKING, Any

from kjbert.errors import InputError, RunError

if TYPE_CHECKING:
    from kjbert.api import Index, Model, fine_tune, keras_model, load

__version__ = "0.2.0"
__all__ = [
    "Index",
    "InputError",
    "Model",
    "RunError",
    "__version__",
    "fine_tune",
    "keras_model",
    "load",
]


def __getattr__(name: str) -> Any:
    # Not imported above, so that a command's --help need not wait for NumPy.
    if name in __all__:
        import kjbert.api

        return getattr(kjbert.api, name)
    raise AttributeError(f"module 'kjbert' has no attribute {name!r}")
