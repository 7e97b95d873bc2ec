"""Raw observations and the global state against their declared spaces."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from marl_wrappers.arrays.spaces import Space, supported_space
from marl_wrappers.arrays.validation import misfits
from marl_wrappers.testing.check import Fault, Skip, check, step_check
from marl_wrappers.testing.steps import RawStep, fingerprint
from marl_wrappers.testing.subject import Subject

_UNSEEN = "no observation of the declared shape was seen"
_ADAPTER = "no array of a backend was held over a step; an adapter may reuse its own"
_COPY = "Return a copy of the array. Whoever stores it, as a replay buffer does, sees it change."
_STATES_HELD = 8


def _observations_fit(step: RawStep, kind: str) -> bool:
    examined = False
    for agent, observation in step.observations.items():
        lacks_final = observation is None and agent not in step.movers  # another check's matter
        if agent in step.probe.spaces and not lacks_final:
            if agent not in step.misfits:
                space = step.probe.spaces[agent]
                step.misfits[agent] = list(misfits(space, observation, "observation"))
            for misfit in step.misfits[agent]:
                if misfit.kind == kind:
                    raise Fault(misfit.expected, misfit.found, agent)
            examined |= all(misfit.kind != "shape" for misfit in step.misfits[agent])
    return examined


@step_check(
    "Return the declared structure and shape on every step, the last one included.",
    unexercised="no observation was seen",
)
def observation_shape(step: RawStep) -> bool:
    return _observations_fit(step, "shape")


@step_check(
    "Cast the observation with astype(), or declare its real dtype.",
    unexercised=f"{_UNSEEN}, or no dtype is declared",
)
def observation_dtype(step: RawStep) -> bool:
    return step.probe.declares_dtypes and _observations_fit(step, "dtype")


@step_check("Widen the declared space, or clip the observation.", unexercised=_UNSEEN)
def observation_bounds(step: RawStep) -> bool:
    return _observations_fit(step, "bounds")


@step_check("Look for a division by zero or an overflow.", unexercised=_UNSEEN)
def observation_finite(step: RawStep) -> bool:
    return _observations_fit(step, "finite")


def _states(subject: Subject, most: int) -> Iterator[tuple[Space, Any]]:
    """Plays on its own, since state() may draw or cache what observations wrongly rely on."""
    recorded = sum(map(len, subject.episodes))
    probe = subject.probe()
    if probe.options.with_state == "observations":
        raise Skip("this library builds the state from the observations")
    declared = probe.state_space()
    if declared is None:
        raise Skip("there is no global state")
    space = supported_space(declared, "The global state's space")
    for _ in islice(subject.play(probe), min(recorded, most)):
        yield space, probe.state()


@check(
    "Make state() fit state_space on every step, also after an agent has finished. "
    "make(..., with_state='observations') gives a state without it."
)
def state_fits_space(subject: Subject) -> None:
    for space, state in _states(subject, subject.max_steps):
        for misfit in misfits(space, state, "state"):
            if misfit.kind != "dtype" or subject.episodes[0][0].probe.declares_dtypes:
                raise Fault(misfit.expected, misfit.found)


@check(_COPY)
def state_stays_unchanged(subject: Subject) -> None:
    if not subject.episodes[0][0].probe.used_directly:
        raise Skip(_ADAPTER)
    held = [(state, fingerprint(state)) for _, state in _states(subject, _STATES_HELD)]
    if len(held) < 2:
        raise Skip("no action could be taken")
    if any(fingerprint(state) != original for state, original in held):
        raise Fault("each array from state() to keep its values", "that one was overwritten")


@step_check(_COPY, unexercised=_ADAPTER)
def arrays_stay_unchanged(step: RawStep) -> bool:
    if not (step.probe.used_directly and step.earlier):
        return False
    # The oldest step that is held shows a ring of buffers.
    for earlier in (step.earlier[-1], step.earlier[0]):
        for field, values in (
            ("observation", earlier.observations),
            ("action mask", earlier.masks),
        ):
            for agent, value in values.items():
                if fingerprint(value) != earlier.fingerprints[field, agent]:
                    expected = f"the {field} of step {earlier.place.number} to keep its values"
                    raise Fault(expected, "that it was overwritten", agent)
    return True
