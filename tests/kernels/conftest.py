import os
import sys
from pathlib import Path

import pytest

from kjbert.kernels.build import compile_form, library_path
from kjbert.kernels.choice import runnable_forms

# The portable code in AVX-512's shapes, which most machines could not test otherwise.
WIDE = "wide"
WIDE_OPTIONS = ("-DLANES=16", "-DPANEL_VECTORS=4", "-Wno-psabi")
FORMS = {form.name: form for form in runnable_forms()}
FORMS[WIDE] = runnable_forms()[0]._replace(name=WIDE, header="portable")
OTHER_BUILDS = os.environ.get("KJBERT_TEST_KERNELS")  # a folder, as of those with sanitizers


def build_of(form):
    path = library_path(form)
    return Path(OTHER_BUILDS or path.parent, path.name)


@pytest.fixture(scope="session", params=FORMS)
def library(request):
    form = FORMS[request.param]
    path = build_of(form)
    if form.name == WIDE and not OTHER_BUILDS:
        path = request.config.cache.mkdir("kernels") / path.name
        if not path.exists():
            compile_form(form, sys.platform, path, WIDE_OPTIONS)
    assert path.exists(), "The kernels are not built for these sources. Run launch/setup.sh."
    return path
