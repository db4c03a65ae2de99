"""Asks TensorFlow about files, in a process of its own, so that the tests never load it."""

import contextlib
import io
import json
import subprocess
import sys


def ask(function, **arguments):
    request = json.dumps([function.__name__, arguments])
    command = [sys.executable, __file__]
    done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def shapes(prefixes):
    import tensorflow as tf

    return {name: dict(tf.train.list_variables(prefix)) for name, prefix in prefixes.items()}


def serve(models, example=None):
    """Each folder's signatures and its batches' logits. Then the example's, and its output."""
    import tensorflow as tf

    def describe(specs):
        return {k: {"dtype": v.dtype.name, "shape": v.shape.as_list()} for k, v in specs.items()}

    answers = []
    for folder, batches in models:
        loaded = tf.saved_model.load(folder)
        call = loaded.signatures["serving_default"]
        names = ("input_word_ids", "input_mask", "input_type_ids")
        feeds = [dict(zip(names, map(tf.constant, batch), strict=True)) for batch in batches]
        answers.append(
            {
                "signatures": list(loaded.signatures),
                "inputs": describe(call.structured_input_signature[1]),
                "outputs": describe(call.structured_outputs),
                "logits": [call(**feed)["classification"].numpy().tolist() for feed in feeds],
            }
        )
    if example:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example, names := {})
        answers.append([names["logits"].tolist(), printed.getvalue()])
    return answers


if __name__ == "__main__":
    sys.modules.update(jax=None, keras=None)  # a server has neither
    name, arguments = json.load(sys.stdin)
    json.dump({"shapes": shapes, "serve": serve}[name](**arguments), sys.stdout)
