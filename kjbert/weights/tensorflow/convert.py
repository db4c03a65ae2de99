"""The program that copies a TensorFlow checkpoint's BERT tensors into a safetensors file."""

import sys
from pathlib import Path

from kjbert.errors import InputError
from kjbert.weights.tensorflow.names import map_names
from kjbert.weights.tensorflow.process import BAD_INPUT, import_tensorflow
from kjbert.weights.tensors import save_safetensors


def convert(prefix: str, result: Path, origin: str) -> None:
    """Write the tensors to `result` under their own keys and shapes, which need no config."""
    tf = import_tensorflow()
    failures = (tf.errors.OpError, ValueError, RuntimeError, IndexError)
    try:
        reader = tf.train.load_checkpoint(prefix)
        keys = sorted(reader.get_variable_to_shape_map())
    except failures:
        raise InputError(
            f"{origin}.index is cut short, or not a TensorFlow checkpoint. Copy it again."
        ) from None
    tensors = {}
    for key in map_names(keys).values():
        try:
            tensors[key] = reader.get_tensor(key)
        except failures:
            raise InputError(
                f"{origin}: tensor {key} cannot be read, because a .data file is missing, cut "
                "short or corrupt. Copy the checkpoint again."
            ) from None
    if not tensors:
        raise InputError(
            f"{origin} is not a BERT checkpoint of google-research/bert or Model Garden: it has "
            f"tensors such as {', '.join(keys[-2:])}. Give the training checkpoint of such a job."
        )
    save_safetensors(tensors, result)


if __name__ == "__main__":
    try:
        convert(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
    except InputError as error:
        sys.stdout.write(str(error))
        sys.exit(BAD_INPUT)
