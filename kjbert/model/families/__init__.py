"""The kinds of encoder. A new one is a file here, and a row in `FAMILIES`."""

from typing import Any

from kjbert.errors import InputError
from kjbert.model.families.albert import Albert
from kjbert.model.families.bert import Bert
from kjbert.model.families.deberta import DebertaV3
from kjbert.model.families.distilbert import DistilBert
from kjbert.model.families.electra import Electra
from kjbert.model.families.family import Family
from kjbert.model.families.modernbert import ModernBert
from kjbert.model.families.mpnet import MpNet
from kjbert.model.families.roberta import Roberta, XlmRoberta
from kjbert.model.spec import Architecture

_CLASSES = Bert, DistilBert, Roberta, XlmRoberta, Albert, Electra, MpNet, DebertaV3, ModernBert
FAMILIES: dict[str, Family] = {family.name: family() for family in _CLASSES}


def family_of(arch: Architecture) -> Family:
    """Return the family of a model."""
    return FAMILIES[arch.family]


def family_of_backbone(class_name: object, origin: str) -> Family:
    """Return the family of a KerasNLP backbone's class. `origin` names the model in an error."""
    for family in FAMILIES.values():
        if family.keras_nlp and family.keras_nlp.backbone_class == class_name:
            return family
    raise InputError(f"{origin} holds a {class_name}. {_remedy()}")


def parse_architecture(config: dict[str, Any], origin: str) -> Architecture:
    """Check and read Hugging Face's `config.json`, or Google's `bert_config.json`."""
    name = str(config.get("model_type") or Bert.name)
    if name not in FAMILIES:
        raise InputError(f"{origin}: model_type is {name!r}, which kjbert cannot run. {_remedy()}")
    return FAMILIES[name].parse(config, origin)


def _remedy() -> str:
    titles = ", ".join(family.title for family in FAMILIES.values())
    return f"Choose a model of one of these families: {titles}."
