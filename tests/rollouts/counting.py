"""A policy whose memory can be worked out by hand."""

import numpy as np

import marl_wrappers as mw
from tests.rollouts.games import first_legal


class Counting(mw.Policy):
    """Counts an agent's actions from 5, and attaches its context. It spoils what it is given."""

    def initial_memory(self):
        return {"count": np.int64(5), "trace": (np.ones(2, np.float32),)}

    def act(self, seen, context):
        known = {
            name: np.array(value)
            for name, value in context._asdict().items()
            if name != "memory" and value is not None
        }
        actions = first_legal(seen)
        for array in (seen.legal_actions, *context[:5]):
            array[...] = 0
        context.memory["count"] += 1
        context.memory["trace"][0][:, 0] = known["episode_id"] % 1000
        return mw.Decision(actions, context.memory, {"context": known})


def assert_counts_each_life(batch):
    lives = [life for policy in batch for life in batch.trajectories(policy)]
    assert len(lives) > 3
    for life in lives:
        ages = np.arange(len(life["t"]))
        assert (life["memory"]["count"] == ages + 5).all()
        assert (life["context"]["first"] == (ages == 0)).all()
        assert (
            life["memory"]["trace"][0][:, 0] == np.where(ages, life["episode_id"] % 1000, 1)
        ).all()
