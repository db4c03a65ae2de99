"""The kinds of encoder. A new one is a file here, and a row in `FAMILIES`."""

import dataclasses
import math
from typing import Any

from kjbert.errors import InputError
from kjbert.model.families.albert import ALBERT
from kjbert.model.families.bert import BERT
from kjbert.model.families.distilbert import DISTILBERT
from kjbert.model.families.electra import ELECTRA
from kjbert.model.families.family import Family, Shapes
from kjbert.model.families.roberta import ROBERTA
from kjbert.model.families.xlm_roberta import XLM_ROBERTA
from kjbert.model.spec import Architecture

FAMILIES: dict[str, Family] = {
    family.name: family for family in (BERT, DISTILBERT, ROBERTA, XLM_ROBERTA, ALBERT, ELECTRA)
}


def family_of(arch: Architecture) -> Family:
    return FAMILIES[arch.family]


def family_of_backbone(class_name: object, origin: str) -> Family:
    by_class = {family.backbone_class: family for family in FAMILIES.values()}
    if str(class_name) not in by_class:
        raise InputError(f"{origin} holds a {class_name}. {_choose()}")
    return by_class[str(class_name)]


def parse_architecture(config: dict[str, Any], origin: str) -> Architecture:
    """Check Hugging Face's `config.json`, or Google's `bert_config.json`, which names no family."""
    name = str(config.get("model_type") or BERT.name)
    if name not in FAMILIES:
        raise InputError(f"{origin}: model_type is {name!r}, which kjbert cannot run. {_choose()}")
    return FAMILIES[name].parse(config, origin)


def _choose() -> str:
    titles = ", ".join(family.title for family in FAMILIES.values())
    return f"Choose a model of one of these families: {titles}."


def weight_shapes(arch: Architecture, num_outputs: int | None = None) -> Shapes:
    """Name every weight, with the head's if `num_outputs` is given. Kernels are [in, out]."""
    return family_of(arch).weight_shapes(arch, num_outputs)


def parameter_count(arch: Architecture) -> int:
    """Without the head."""
    return sum(math.prod(shape) for shape in weight_shapes(arch).values())


def step_parameter_count(arch: Architecture) -> int:
    """For estimates. A step holds only its data's words, and few data sets have more than these."""
    return parameter_count(dataclasses.replace(arch, vocab_size=min(arch.vocab_size, 50_000)))
