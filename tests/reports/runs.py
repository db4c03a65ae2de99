"""Made-up runs to report on."""

import numpy as np

from kjbert.data.examples import Examples, JobData
from kjbert.data.rows import TextRows
from kjbert.reports.next_steps import RunFiles


def report_inputs(task, labels, logits, texts=None, steps=100):
    """Return the arguments of `render_report`."""
    labels, logits = np.asarray(labels), np.asarray(logits, np.float32)
    count = len(labels)
    examples = Examples(
        np.zeros(count, np.int32), np.zeros(count, np.int8), np.arange(count + 1), labels
    )
    outcomes = task.outcomes(labels, logits)
    scores = task.score(outcomes, labels)
    noise = np.random.default_rng(0).gamma(8, 1 / 8, steps).tolist()
    history = [
        {
            "step": i + 1,
            "loss": (0.2 + 0.5 ** (1 + 4 * i / steps)) * noise[i],
            "learning_rate": 5e-5 * min(10 * i / steps, (1 - i / steps) / 0.9),
        }
        for i in range(steps)
    ]
    for step in sorted({steps // 3, 2 * steps // 3, steps} - {0}):
        share = 0.7 + 0.3 * step / steps
        history.append({"step": step, "eval": {k: v * share for k, v in scores.items()}})
    phases = {"startup": 2.1, "compilation": 3.4, "steps": 140.0, "waiting_for_data": 0.02}
    phases |= {"validation": 0.8, "saves": 0.1, "export": 0.6}
    signs = task.signs_of_no_learning(outcomes, labels, task.baseline_scores(labels, labels))
    summary = {
        "model": f"maker/tiny@{'a' * 40} (Hugging Face; 2 layers, 128 wide, 4.4M weights)",
        "train": {"examples": 3200, "steps": steps, "tokens_per_second": 41234.5},
        "eval": scores,
        "majority": task.baseline_scores(labels, labels),
        "exported_step": steps,
        "findings": [{"kind": "not_learnt", "message": sign} for sign in signs],
        "cores": {"cores": 2, "devices": 2, "threads": 1},
        "time": {"total": 147.02, **phases, "background": {"validation": 4.2}, "core_use": 0.93},
    }
    rows = {"eval": TextRows(texts)} if texts else {}
    return {
        "metrics": summary,
        "history": history,
        "data": JobData(task, examples, {"eval": examples}, rows=rows, name="data/pets.csv"),
        "files": RunFiles("my runs/out"),
        "outcomes": outcomes,
        "flags": "--learning_rate=5e-05\n--seed=1\n",
    }
