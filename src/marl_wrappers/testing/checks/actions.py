"""A warning: a backend that writes into the actions that it is given."""

import contextlib
from itertools import islice

import numpy as np

from marl_wrappers.testing.check import Fault, Skip, check
from marl_wrappers.testing.steps import fingerprint
from marl_wrappers.testing.subject import Subject, choose


@check("Copy an action before changing it: `action = np.clip(action, ...)`.", warning=True)
def actions_stay_unchanged(subject: Subject) -> None:
    first = subject.episodes[0]
    if not first[0].probe.used_directly:
        raise Skip("only this library calls an adapter, and it passes copies")
    if len(first) == 1:
        raise Skip("no action could be taken")
    _watch_actions(subject, ints_as_arrays=False)
    # Indexing a batch can give 0-d arrays. A backend is free to refuse them.
    with contextlib.suppress(TypeError, ValueError, LookupError, AssertionError):
        _watch_actions(subject, ints_as_arrays=True)


def _watch_actions(subject: Subject, ints_as_arrays: bool) -> None:
    policy = subject.random_policy()
    step = subject.reset(subject.probe(), next(subject.seeds()))
    for _ in islice(subject.episodes[0], 1, subject.short_run):
        actions = choose(step, policy)
        if not actions:
            return
        if ints_as_arrays:
            actions = {a: np.array(x) if isinstance(x, int) else x for a, x in actions.items()}
        step = subject.step(step, actions)
        for agent, given in step.place.actions[-1].items():
            if fingerprint(given) != fingerprint(actions.get(agent)):
                expected = f"the caller's action {given!r} to stay as it is"
                raise Fault(expected, repr(actions.get(agent)), agent)
