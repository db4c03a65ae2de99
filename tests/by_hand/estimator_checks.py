"""scikit-learn's own checks of the estimators, with a real toy job for each fit.

The checks feed numbers, and skip an estimator that takes text. So here each number is spelt out.
"""

import sys
import tempfile
from pathlib import Path

from sklearn.utils import check_array
from sklearn.utils.estimator_checks import check_estimator

from kjbert import cli
from kjbert.sklearn import TextClassifier, TextRegressor
from tests.commands import write_toy_model


class Spelt:
    def _texts(self, X, *, reset):
        return super()._texts(check_array(X).round(1).astype(str), reset=reset)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        tags.input_tags.string = tags.input_tags.one_d_array = False
        (tags.classifier_tags or tags.regressor_tags).poor_score = True  # it reads no arithmetic
        return tags


class SpeltClassifier(Spelt, TextClassifier):
    pass


class SpeltRegressor(Spelt, TextRegressor):
    pass


def run_checks(estimator):
    """The number that passed, and the failures."""
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    return sum(r["status"] == "passed" for r in results), failed


def main(argv):
    with tempfile.TemporaryDirectory() as folder:
        flags = {"initial_checkpoint": str(write_toy_model(Path(folder) / "model"))}
        flags |= {"recipe": "classic", "max_steps": 1, "num_devices": 1}
        results = [run_checks(kind(**flags)) for kind in (SpeltClassifier, SpeltRegressor)]
    print(*results, sep="\n")
    sys.exit(any(failed for _, failed in results))


if __name__ == "__main__":
    cli.run(main)
