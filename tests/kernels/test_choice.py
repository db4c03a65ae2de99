import types
from dataclasses import replace

import pytest

from kjbert.config.settings import TrainingSettings
from kjbert.errors import InputError
from kjbert.kernels import choice
from kjbert.kernels.build import INSTRUCTION_SETS
from kjbert.model.families import FAMILIES
from kjbert.tasks.embedding import Embedding
from tests.toys import toy_architecture

BERT = toy_architecture()
AVX2 = "sse2 avx avx2 fma bmi2 f16c movbe"
AVX512 = f"{AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
EVERY_FORM = [instruction_set.name for instruction_set in INSTRUCTION_SETS]


@pytest.fixture
def pretend(monkeypatch):
    """Sets the processor, and the forms whose libraries load."""

    def apply(flags=AVX2, family=6, machine="x86_64", built=EVERY_FORM):
        def load(name):
            if name not in built:
                raise OSError(name)

        features = f"cpu family\t: {family}\nflags\t\t: {flags}"
        monkeypatch.setattr(choice, "processor_features", lambda: features)
        monkeypatch.setattr(choice, "this_machine", lambda: machine)
        monkeypatch.setattr(choice, "library_path", lambda instruction_set: instruction_set.name)
        monkeypatch.setattr(choice, "ctypes", types.SimpleNamespace(CDLL=load))

    def forget():
        choice._loadable_instruction_set.cache_clear()
        choice._announce_fallback.cache_clear()

    forget()
    yield apply
    forget()


@pytest.mark.parametrize(
    ("flags", "family", "machine", "name", "precision"),
    [
        (f"{AVX512} avx512_vnni sse4a", 26, "x86_64", "avx512_vnni", "int8"),  # Zen 5
        (AVX512, 6, "x86_64", "avx512", "int8"),  # Skylake
        (f"{AVX2} avx512f avx512cd", 6, "x86_64", "avx2", "int8"),  # Xeon Phi
        (f"{AVX2} sse4a", 25, "x86_64", "avx2", "int8"),  # Zen 3
        ("sse2 avx", 6, "x86_64", "portable", "float32"),
        ("fp asimd asimddp", 0, "aarch64", "neon_dotprod", "int8"),  # Graviton 2
        ("fp asimd", 0, "aarch64", "neon", "float32"),
        (AVX512, 6, "aarch64", "neon", "float32"),  # an emulator shows its host's flags
    ],
)
def test_auto_follows_the_processor(pretend, flags, family, machine, name, precision):
    pretend(flags, family, machine)
    instruction_set = choice.choose_instruction_set("auto")
    assert choice.describe(instruction_set) == f"native, for {name}"
    assert choice.choose_precision("auto", instruction_set, BERT) == precision
    assert choice.choose_gradients("auto", instruction_set, BERT) == "sampled"
    assert [choice.choose_precision(p, instruction_set, BERT) for p in ("int16", "float32")] == [
        "int16",
        "float32",
    ]


def test_a_library_that_does_not_load_gives_way_to_the_next(pretend):
    pretend(AVX512, built=["avx2", "portable"])
    assert choice.choose_instruction_set("native").name == "avx2"


@pytest.mark.parametrize("lack", [{"built": []}, {"machine": "riscv64"}])
def test_the_fallback_is_announced_in_one_line(pretend, caplog, lack):
    pretend(**lack)
    assert [choice.choose_instruction_set("auto") for _ in range(2)] == [None, None]
    [line] = caplog.text.splitlines()
    assert "XLA's slower ones" in line and "launch/setup.sh" in line
    assert choice.choose_precision("auto", None, BERT) == "float32"


@pytest.mark.parametrize(
    ("name", "otherwise"), [("avx2", "int8_backward"), ("neon_dotprod", "float32")]
)
def test_auto_is_int8_only_for_the_families_that_tolerate_it(name, otherwise):
    (instruction_set,) = (each for each in INSTRUCTION_SETS if each.name == name)
    for family in FAMILIES:
        chosen = choice.choose_precision("auto", instruction_set, toy_architecture(family=family))
        is_int8 = family in ("bert", "distilbert", "mpnet", "deberta-v2")
        assert chosen == ("int8" if is_int8 else otherwise), family


@pytest.mark.parametrize(
    ("width", "examples", "requested", "gradients"),
    [
        (768, 2490, "auto", "exact"),
        (768, 2490, "sampled", "sampled"),
        (768, 3668, "auto", "exact"),
        (768, 8551, "auto", "sampled"),
        (384, 2490, "auto", "sampled"),
    ],
)
def test_a_wide_model_on_few_examples_gets_exact_gradients(width, examples, requested, gradients):
    training, model = TrainingSettings(gradients=requested), toy_architecture(hidden_size=width)
    assert choice.choose_arithmetic(training, model, examples).gradients == gradients


def test_cosent_gets_exact_gradients_and_tagging_samples_less():
    def gradients(task):
        return choice.choose_arithmetic(TrainingSettings(), BERT, 10_000, task).gradients

    assert gradients(Embedding(scored_pairs=True)) == "exact"
    assert gradients(Embedding()) == "sampled"
    pooled, tokens = (
        choice.sampling_for("sampled", a) for a in (BERT, replace(BERT, head="tokens"))
    )
    assert [2 * threshold for threshold in tokens] == list(pooled)


def test_what_needs_native_kernels_is_refused_without_them(pretend):
    pretend(built=[])
    with pytest.raises(InputError, match="--kernels=native, but none are built"):
        choice.choose_instruction_set("native")
    with pytest.raises(InputError, match="int16, which needs the native kernels"):
        choice.choose_precision("int16", None, BERT)
    with pytest.raises(InputError, match="gradients, which needs the native kernels"):
        choice.choose_gradients("sampled", None, BERT)
    assert choice.choose_gradients("auto", None, BERT) == "exact"


def test_xla_by_request_is_no_fallback(pretend, caplog):
    pretend()
    assert (
        choice.choose_instruction_set("xla") is None
        and choice.choose_instruction_set("auto", pack=False) is None
    )
    assert not caplog.text
