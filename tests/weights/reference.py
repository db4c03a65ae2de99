"""A plain NumPy BERT in float64, and the batches that loaded and exported models are held to."""

import numpy as np

from kjbert.keras_bridge import classifier as classifier_module
from kjbert.keras_bridge.classifier import uninitialized
from kjbert.model.spec import TrainedModel
from kjbert.runtime.keras_import import import_keras_nlp
from kjbert.tasks import SingleLabel
from tests.toys import random_weights, toy_architecture, toy_vocabulary

keras_nlp = import_keras_nlp()

COLOURS = SingleLabel(("red", "grün", "blue"), max_seq_length=96, num_texts=1)


def toy_model(task=COLOURS, **changes):
    arch = toy_architecture(**{"num_hidden_layers": 2, **changes})
    return TrainedModel(arch, random_weights(arch, task.num_outputs), task, toy_vocabulary())


def random_batch(arch, rows, length):
    """Token ids, mask and segment ids; every row but the first is padded."""
    rng = np.random.default_rng(length)
    lengths = np.array([length, *rng.integers(2, length, rows - 1)])[:, None]
    mask = np.arange(length) < lengths
    ids = rng.integers(1, arch.vocab_size, (rows, length)) * mask
    segments = (np.arange(length) >= lengths // 2) * mask
    return tuple(array.astype(np.int32) for array in (ids, mask, segments))


def keras_inputs(ids, mask, segments):
    return {"token_ids": ids, "padding_mask": mask, "segment_ids": segments}


def stock_classifier(arch, weights):
    """KerasNLP's own, without dropout."""

    def build():
        backbone = keras_nlp.models.BertBackbone(
            vocabulary_size=arch.vocab_size,
            num_layers=arch.num_hidden_layers,
            num_heads=arch.num_attention_heads,
            hidden_dim=arch.hidden_size,
            intermediate_dim=arch.intermediate_size,
            dropout=0.0,
            max_sequence_length=arch.max_position_embeddings,
            num_segments=arch.type_vocab_size,
        )
        outputs = len(weights["head/bias"])
        return keras_nlp.models.BertTextClassifier(backbone, outputs, dropout=0.0, compile=False)

    classifier = uninitialized(build)
    for name, variable in variables_by_name(classifier).items():
        variable.assign(np.reshape(weights[name], variable.shape).copy())
    return classifier


def variables_by_name(stock):
    arch = toy_architecture(num_hidden_layers=stock.backbone.num_layers)
    return classifier_module.variables_by_name(stock, arch)


def values(variables):
    return {name: np.array(variable.value) for name, variable in variables.items()}


def stock_logits(classifier, *batch):
    import jax

    return np.asarray(jax.jit(lambda inputs: classifier(inputs))(keras_inputs(*batch)))


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def reference_logits(
    arch, weights, ids, mask, segments, pre_norm=False, summary=lambda x, mask: x[:, 0]
):
    w = {name: value.astype(np.float64) for name, value in weights.items()}

    def dense(x, name):
        return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * w[f"{name}/gamma"] + w[f"{name}/beta"]

    x = w["embeddings/word"][ids] + w["embeddings/position"][: ids.shape[1]]
    x = norm(x + w["embeddings/segment"][segments], "embeddings/norm")
    for layer in (f"layer_{i}" for i in range(arch.num_hidden_layers)):
        attended = norm(x, f"{layer}/attention_norm") if pre_norm else x
        q, k, v = (
            dense(attended, f"{layer}/{part}").reshape(*ids.shape, arch.num_attention_heads, -1)
            for part in ("query", "key", "value")
        )
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
        p = np.exp(scores - scores.max(-1, keepdims=True)) * mask[:, None, None, :]
        context = np.einsum("bhqk,bkhd->bqhd", p / p.sum(-1, keepdims=True), v).reshape(x.shape)
        x = x + dense(context, f"{layer}/attention_output")
        x = x if pre_norm else norm(x, f"{layer}/attention_norm")
        wide = dense(norm(x, f"{layer}/output_norm") if pre_norm else x, f"{layer}/intermediate")
        x = x + dense(tanh_gelu(wide), f"{layer}/output")
        x = x if pre_norm else norm(x, f"{layer}/output_norm")
    return dense(np.tanh(dense(summary(x, mask), "pooler")), "head")
