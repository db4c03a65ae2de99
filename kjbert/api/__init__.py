"""The Python API. `kjbert` exports these names, and nothing else in the package is public."""

from kjbert.api.model import Index, Model, load
from kjbert.api.training import fine_tune, keras_model

__all__ = ["Index", "Model", "fine_tune", "keras_model", "load"]
