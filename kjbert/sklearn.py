"""scikit-learn estimators, whose parameters are the flags of `train`.

>>> classifier = TextClassifier(initial_checkpoint="google/bert_uncased_L-2_H-128_A-2")
>>> cross_val_score(classifier, texts, labels)
"""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

import numpy as np

import kjbert
from kjbert import scratch
from kjbert.config.table import TRAIN_FLAGS
from kjbert.errors import InputError
from kjbert.extras import require

require("sklearn", "sklearn", "kjbert.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import Tags, multiclass, validation  # noqa: E402

__all__ = ["TextClassifier", "TextRegressor"]

# X and y replace the flags that say where the data is and how to read it, except for these.
_DATA_PARAMETERS = {"max_seq_length", "validation_fraction", "class_weights", "truncation"}
_MODE_FLAGS = {"mode", "do_train", "do_eval", "do_predict", "predict_checkpoint_path"}
_PARAMETERS = ["flagfile"] + [
    name
    for flag in TRAIN_FLAGS.values()
    if flag.name in _DATA_PARAMETERS
    or not (flag.topic in ("data", "tables") or flag.name in _MODE_FLAGS)
    for name in (flag.name, *flag.aliases)
]


class _BadValueError(InputError, ValueError):
    """scikit-learn and its users expect a ValueError."""


class _StoredModel:
    """The files of a model's folder. A pickle holds them, and not the opened model."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files

    @classmethod
    def read(cls, folder: Path) -> Self:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return cls({str(path.relative_to(folder)): path.read_bytes() for path in files})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._files,)

    @functools.cached_property
    def opened(self) -> "kjbert.Model":
        with scratch.temporary_folder(None, "model") as folder:
            for name, content in self._files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            return kjbert.load(folder)


class _TextEstimator(BaseEstimator):
    def __init__(self, **flags: Any) -> None:
        for name in flags.keys() - _PARAMETERS:
            close = get_close_matches(name, _PARAMETERS, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            hint = " The data is what fit is given." if name in TRAIN_FLAGS else hint
            raise TypeError(f"{type(self).__name__} has no parameter {name}.{hint}")
        self.__dict__.update(dict.fromkeys(_PARAMETERS), **flags)

    # scikit-learn reads an estimator's parameters from this.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        + [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None) for n in _PARAMETERS]
    )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(dict.fromkeys(_PARAMETERS) | state)  # an old pickle lacks newer flags

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # As for CountVectorizer: two_d_array stands for a matrix of numbers.
        tags.input_tags.string, tags.input_tags.one_d_array = True, True
        tags.input_tags.two_d_array = False
        return tags

    def _texts(self, X: Any, *, reset: bool) -> np.ndarray:
        """Check X, and return it as [rows, 1 or 2] texts. More than two columns are joined."""
        if reset:  # A fit that fails leaves the estimator unfitted.
            self.__dict__.pop("_stored", None)
        else:
            validation.check_is_fitted(self)
        texts = np.asarray(list(X) if isinstance(X, Iterator) else X, dtype=object)
        if texts.ndim not in (1, 2) or not texts.size:
            problem = f"has the shape {texts.shape}" if texts.ndim else f"is a {type(X).__name__}"
            raise _BadValueError(
                f"X {problem}. Give a list of texts or of pairs, or a table of text columns."
            )
        texts = texts.reshape(len(texts), -1)
        for index, row in enumerate(texts):
            for text in row:
                if not isinstance(text, str):
                    raise _BadValueError(
                        f"Row {index} of X has {text!r:.60}, which is not a string. Give only "
                        "columns of text, with '' for a missing one."
                    )
        named = X if hasattr(X, "columns") else texts
        validation.validate_data(self, named, reset=reset, skip_check_array=True)
        if texts.shape[1] > 2:
            return np.array([[" ".join(filter(str.strip, row))] for row in texts], object)
        return texts

    def _train(self, texts: np.ndarray, labels: dict[str, Any], **fixed_flags: Any) -> None:
        columns = dict(zip(("text", "text_pair"), texts.T.tolist(), strict=False))
        flags = {name: v for name, v in self.get_params().items() if v is not None} | fixed_flags
        flags |= {"text_columns": list(columns), "label_column": ",".join(labels)}
        if flags.get("old_classes") == "keep":
            raise _BadValueError(
                "An estimator predicts only the classes of y, so old_classes cannot be keep. "
                "Call kjbert.fine_tune to keep them."
            )
        named = ("job_dir", *TRAIN_FLAGS["job_dir"].aliases)
        job_dir = next((flags.pop(name) for name in named if name in flags), None)
        if job_dir is None and flags.setdefault("export_formats", "none") != "none":
            raise _BadValueError("export_formats needs a job_dir to write to. Give one.")
        if "://" in str(job_dir):
            raise _BadValueError(
                f"job_dir is {job_dir}, but an estimator's must be a local folder."
            )
        with scratch.temporary_folder(None, "job") as temporary:
            job = Path(job_dir or temporary).expanduser()
            try:
                self.metrics_ = kjbert.fine_tune(train_data=columns | labels, job_dir=job, **flags)
            except InputError as error:
                raise _BadValueError(str(error)) from None
            self._stored = _StoredModel.read(job / "model")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_stored")


class TextClassifier(ClassifierMixin, _TextEstimator):
    """Fine-tunes a model on texts or pairs. y has a label for each, or a row of 0s and 1s."""

    def fit(self, X: Any, y: Any) -> Self:
        """Fine-tune on the texts X and the targets y, and return the estimator."""
        texts = self._texts(X, reset=True)
        y = _targets(self, texts, y)
        multiclass.check_classification_targets(y)
        self._several = multiclass.type_of_target(y) == "multilabel-indicator"
        # Classes are named by position, since the table reader would tidy and merge their names.
        if self._several:
            self.classes_ = np.arange(y.shape[1])
            labels = {self._class_name(k): y[:, k].astype(int).tolist() for k in self.classes_}
        else:
            y = validation.column_or_1d(y, warn=True)
            self.classes_, positions = np.unique(y, return_inverse=True)
            labels = {"label": list(map(self._class_name, positions))}
            if len(self.classes_) < 2:
                raise _BadValueError(f"y has one class, {y[0]}. A classifier needs two or more.")
        problem = "multi_label" if self._several else "single_label"
        self._train(texts, labels, problem_type=problem, class_weights=self._weights())
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities as [rows, classes], in the order of `classes_`."""
        texts, model = self._texts(X, reset=False), self._stored.opened
        # The model lacks a label that no row of a multi-label y had.
        probabilities = np.zeros((len(texts), len(self.classes_)))
        known = [int(name.split()[0].removeprefix("class_")) for name in model.labels]
        probabilities[:, known] = model.predict_proba(texts.tolist())
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return a class for each row or, after a multi-label fit, a row of 0s and 1s."""
        validation.check_is_fitted(self)
        if not self._several:
            return self.classes_[self.predict_proba(X).argmax(1)]
        lines = self._stored.opened.predict(self._texts(X, reset=False).tolist())
        names = list(map(self._class_name, self.classes_))
        return np.array([[name in line["labels"] for name in names] for line in lines], int)

    def unfamiliarity(self, X: Any) -> np.ndarray:
        """Return, for each row, the share of rows like those of `fit` that are more familiar."""
        texts = self._texts(X, reset=False).tolist()
        lines = self._stored.opened.predict(texts, top_k=1, max_unfamiliarity=1)
        return np.array([line["unfamiliarity"] for line in lines])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _class_name(self, position: int) -> str:
        """Return a unique name. A class's own words follow, since they help with few rows."""
        label = self.classes_[position]
        words = re.findall(r"[^\W_]+", label) if isinstance(label, str) else []
        return " ".join([f"class_{position:0{len(str(len(self.classes_) - 1))}}", *words])

    def _weights(self) -> Any:
        weights = self.get_params()["class_weights"]
        if not isinstance(weights, Mapping):
            return weights
        names = {label: self._class_name(k) for k, label in enumerate(self.classes_.tolist())}
        for label in weights.keys() - names:
            raise _BadValueError(f"class_weights has {label!r}, which y lacks. Leave it out.")
        return {names[label]: weight for label, weight in weights.items()}


class TextRegressor(RegressorMixin, _TextEstimator):
    """Fine-tunes a model on texts or pairs. y has a number for each."""

    def fit(self, X: Any, y: Any) -> Self:
        """Fine-tune on the texts X and the targets y, and return the estimator."""
        texts = self._texts(X, reset=True)
        scores = validation.column_or_1d(_targets(self, texts, y), dtype=np.float64, warn=True)
        self._train(texts, {"score": scores.tolist()}, problem_type="regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted number for each row."""
        texts = self._texts(X, reset=False)
        return np.array([line["score"] for line in self._stored.opened.predict(texts.tolist())])


def _targets(estimator: BaseEstimator, texts: np.ndarray, y: Any) -> np.ndarray:
    if y is None:
        name = type(estimator).__name__
        raise _BadValueError(f"{name} requires y to be passed, but the target y is None.")
    y = validation.check_array(y, ensure_2d=False, dtype=None, ensure_min_samples=2, input_name="y")
    validation.check_consistent_length(texts, y)
    return y
