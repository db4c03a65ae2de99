"""The Python that has PyTorch and transformers."""

import pytest

from kjbert.benchmark.environment import peers_python
from tests import conftest


def transformers_python():
    """It lies in the user's cache, and not in the tests' own, so that it is installed once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(conftest._user_cache))
        return peers_python(None)
