import pytest

from kjbert.errors import InputError
from kjbert.kernels import build

NEON = next(
    instruction_set for instruction_set in build.INSTRUCTION_SETS if instruction_set.name == "neon"
)


def test_a_bundle_carries_the_kernels_and_the_sources_that_name_them(desk, monkeypatch):
    kernels = desk.bundle() / "kjbert" / "kernels"
    monkeypatch.setattr(build, "SOURCES", kernels / "c")
    monkeypatch.setattr(build, "BUILT", kernels / "built")
    header = build.library_path(NEON, "linux").read_bytes()[:20]
    assert header.startswith(b"\x7fELF") and header.endswith(b"\xb7\0")  # aarch64


def test_an_install_without_them_makes_no_bundle(desk, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "BUILT", tmp_path / "nothing")
    with pytest.raises(
        InputError, match=r"lacks native kernels for aarch64 Linux \(neon_dotprod, neon\)"
    ):
        desk.bundle()
    assert not (tmp_path / "built").exists()
