"""Whether the seed and the actions, and nothing else, decide an episode."""

from collections.abc import Iterator
from itertools import islice

from marl_wrappers.testing.check import Skip, check
from marl_wrappers.testing.differences import first_difference
from marl_wrappers.testing.steps import RawStep
from marl_wrappers.testing.subject import Subject

Pairs = Iterator[tuple[RawStep, RawStep]]


def _must_repeat(pairs: Pairs, when: str) -> None:
    if fault := first_difference(pairs, when):
        raise fault


@check("Draw all chance from one generator, and make it from the seed in reset().")
def seed_repeats_when_fresh(subject: Subject) -> None:
    if subject.unrepeatable:
        raise subject.unrepeatable


@check("Rebuild in reset() all that an episode changes: counters, lists, positions, generators.")
def seed_repeats_when_reused(subject: Subject) -> None:
    episodes = subject.repeatable_episodes()
    if not all(episode[0].movers for episode in episodes):
        raise Skip("a reset leaves nobody to act", "lists_agents")
    # Backwards, each episode has another past than in the recording.
    reordered = episodes[::-1] if len(episodes) > 1 else episodes * 2
    _must_repeat(subject.replay(subject.probe(), reordered), "whatever the instance played before")


@check("Keep state on the instance, not in the class, the module or the global np.random.")
def instances_are_independent(subject: Subject) -> None:
    episodes = subject.repeatable_episodes()
    watched = subject.probe()
    other = subject.probe()
    disturbance = subject.play(other, subject.random_policy(1), subject.seeds(1))

    def disturbed() -> Pairs:
        for pair in islice(subject.replay(watched, episodes), 2 * subject.short_run):
            yield pair
            if subject.recording.crash is None or pair[0].place.number == 0:
                next(disturbance, None)

    _must_repeat(disturbed(), "while a second instance plays")


@check("Make observe() only read: no random draws, no counters, no messages marked as seen.")
def observe_has_no_side_effects(subject: Subject) -> None:
    if not subject.episodes[0][0].probe.layout.sequential:
        raise Skip("a parallel environment has no observe()")
    episodes = subject.repeatable_episodes()
    probe = subject.probe()

    def watched() -> Pairs:
        for recorded, step in islice(subject.replay(probe, episodes), 2 * subject.short_run):
            yield recorded, step
            for agent in step.agents:
                if agent in probe.spaces:
                    probe.observe(agent)
            for agent in step.movers:
                if agent in step.observations and not step.flagged(agent):
                    step.see(agent, *probe.observe(agent))
            yield recorded, step

    _must_repeat(watched(), "however often observe() is called")
