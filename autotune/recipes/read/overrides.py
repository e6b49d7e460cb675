"""Which of a sparkrun recipe's `overrides` apply on a DGX Spark."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from typing import Any

from autotune.recipes.nodes import count

_SPARK: dict[str, object] = {
    "platform": "dgx-spark",
    "vendor": "nvidia",
    "accelerator": "gb10",
    "arch": "sm_121",
    "capability": ["cuda", "unified-memory"],
    "memory_gb": 121,
    "gpus_per_node": 1,
}
_SHAPE = {"tp": "tensor", "pp": "pipeline", "dp": "data", "ep": "expert", "cp": "context"}
_ORDER = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


def applies(when: Mapping[Any, Any], values: Mapping[str, object], runtime: str) -> bool:
    """Whether every condition holds. As in sparkrun, one that is not understood does not."""
    shape = {short: count(values.get(f"{kind}_parallel")) for short, kind in _SHAPE.items()}
    nodes = shape["tp"] * shape["pp"] * shape["dp"]
    family = "vllm" if "vllm" in runtime else runtime
    facts = {**_SPARK, **shape, "nodes": nodes, "runtime": runtime, "runtime_family": family}
    for selector, wanted in when.items():
        if selector == "config" and isinstance(wanted, dict):
            holds = all(_holds(values.get(name), condition) for name, condition in wanted.items())
        else:
            holds = selector in facts and _holds(facts[selector], wanted, is_arch=selector == "arch")
        if not holds:
            return False
    return True


def _holds(actual: object, condition: object, *, is_arch: bool = False) -> bool:
    tests = condition if isinstance(condition, dict) else {"in": condition}
    return all(_passes(name, _forms(actual, is_arch), _forms(operand, is_arch)) for name, operand in tests.items())


def _passes(test: str, actual: list[object], wanted: list[object]) -> bool:
    if test in _ORDER and len(actual) == len(wanted) == 1:
        left, right = actual[0], wanted[0]
        return isinstance(left, float) and isinstance(right, float) and _ORDER[test](left, right)
    shared = any(value in wanted for value in actual)
    return shared if test in ("eq", "in") else test in ("ne", "not_in") and not shared


def _forms(values: object, is_arch: bool) -> list[object]:
    """Each value in the form in which it is compared."""
    forms: list[object] = []
    for value in values if isinstance(values, list) else [values]:
        text = re.sub(r"\D", "", str(value)) if is_arch else str(value).strip().lower()
        forms.append(float(text) if re.fullmatch(r"-?\d+(\.\d*)?", text) else text)
    return forms
