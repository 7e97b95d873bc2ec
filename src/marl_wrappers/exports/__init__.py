"""Our environments behind other libraries' interfaces. Each export imports only its own library."""

from marl_wrappers.exports.behavior_steps import (
    ActionSpec,
    ActionTuple,
    BehaviorSpec,
    DecisionSteps,
    ObservationSpec,
    TerminalSteps,
)

__all__ = [
    "ActionSpec",
    "ActionTuple",
    "BehaviorSpec",
    "DecisionSteps",
    "ObservationSpec",
    "TerminalSteps",
]
