"""A user's own policy or pick, as an argument of a lab's call."""

import copy
from typing import Any

from sparsegrad_lab.labs._shared.workload import Models
from sparsegrad_lab.sparse.policies import Fixed, Policy, TinyProp, check_policy


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def source_of(policy: Policy, name: str, models: Models) -> Any:
    """A script can write one of ours out. Any other goes by `name`, and the lab keeps a copy."""
    if type(check_policy(policy)) in (TinyProp, Fixed) and isinstance(policy.pick, str):
        return policy
    return models.yours(name, copy.deepcopy(policy))
