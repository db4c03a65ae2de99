"""Label Studio's JSON export, in which a task's labels lie among its annotators' results."""

from typing import Any


def is_task(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("data"), dict)
        and isinstance(value.get("annotations"), list)
    )


def as_row(task: Any) -> Any:
    """Drafts and a model's predictions are no labels. The verdict has Prodigy's form."""
    if not is_task(task):
        return task
    done = (a for a in task["annotations"] if isinstance(a, dict) and not a.get("was_cancelled"))
    answers = list(map(_answers, done))
    agreed = all(answer == answers[0] for answer in answers)
    own = {key: task[key] for key in task if key not in ("drafts", "predictions")}
    return own | {
        "annotations": answers[0] if answers else {},
        "answer": "unanswered" if not answers else "accept" if agreed else "disputed",
    }


def _answers(annotation: dict[str, Any]) -> dict[str, list[str]]:
    """By the name of the question."""
    found = {}
    results = annotation.get("result")
    for result in results if isinstance(results, list) else ():
        value = result.get("value") if isinstance(result, dict) else None
        if isinstance(value, dict) and "start" not in value:  # which would be about a span
            for kind in value.keys() & {"choices", "taxonomy", "rating", "number"}:
                items = value[kind] if isinstance(value[kind], list) else [value[kind]]
                paths = ("/".join(map(str, i)) if isinstance(i, list) else str(i) for i in items)
                found[str(result.get("from_name", kind))] = sorted(paths)
    return found
