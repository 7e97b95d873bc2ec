"""A vector and `to_jax` of the same game, which must give equal first episodes."""

import jax
import numpy as np

import marl_wrappers as mw
from tests.simulators.playing import assert_close, of_row, random_actions


def keys_of(seeds):
    return np.stack([jax.random.PRNGKey(seed) for seed in seeds])


def _assert_equal(ours, theirs):
    ours, theirs = (jax.tree.map(np.asarray, each) for each in (ours, theirs))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert jax.tree.map(lambda x: x.dtype, ours) == jax.tree.map(lambda x: x.dtype, theirs)
    assert_close(ours, theirs)


class Twins:
    """Stands in for the vector, so that a comparison with the raw backend covers both.

    Attributes:
        ended: True for the rows whose first episode has been compared to its end.
    """

    def __init__(self, source, num_envs, **options):
        self.vector = mw.make_vector(source, num_envs, **options)
        self.pure = pure = mw.to_jax(source, **options)

        def with_the_rest(state, timestep):
            agent = pure.current_agent(state) if pure.env_type == "sequential" else None
            return state, (timestep, pure.extras(state), pure.infos(state), agent)

        self._reset = jax.jit(jax.vmap(lambda key: with_the_rest(*pure.reset(key))))
        self._step = jax.jit(jax.vmap(lambda *given: with_the_rest(*pure.step(*given))))

    def __getattr__(self, name):
        return getattr(self.vector, name)

    def reset(self, seed):
        self.ended = np.zeros(len(seed), bool)
        self._state, shown = self._reset(keys_of(seed))
        return self._compared(self.vector.reset(seed=seed), shown)

    def step(self, actions):
        self._state, shown = self._step(self._state, actions)
        return self._compared(self.vector.step(actions), shown)

    def play(self, seeds, steps):
        """The timesteps of random play, until every first episode has ended."""
        rng = np.random.default_rng(0)
        timesteps = [self.reset(seeds)]
        while not self.ended.all() and len(timesteps) <= steps:
            timesteps.append(self.step(random_actions(self, timesteps[-1], rng)))
        return timesteps

    def _compared(self, expected, shown):
        *ours, agents = jax.device_get(shown)
        infos = self.vector.infos
        for row in np.flatnonzero(~self.ended):
            theirs = *of_row((expected, self.vector.extras), row), infos[row]
            _assert_equal(of_row(tuple(ours), row), theirs)
            assert agents is None or agents[row] == self.vector.current_agent[row]
        self.ended |= expected.last()
        return expected
