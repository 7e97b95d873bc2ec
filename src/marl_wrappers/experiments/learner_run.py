"""The run of a learner, which plays a vector and learns from batch after batch."""

import functools
import sys
import time
from collections.abc import Iterator

import numpy as np

from marl_wrappers.batches.sample_batch import SampleBatch, episode_tables
from marl_wrappers.core.environment import Environment, refuse_overrides, stack_of
from marl_wrappers.core.global_generators import seed_globals
from marl_wrappers.core.infos import info_columns
from marl_wrappers.core.labels import labels_of
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.experiments.building import factory_named
from marl_wrappers.experiments.learners import (
    WorkerOptions,
    check_learner,
    checked_metrics,
    policies_of,
)
from marl_wrappers.experiments.no_effect import watch_for_zero_sum
from marl_wrappers.experiments.player import Player
from marl_wrappers.experiments.ray_cluster import check_sendable, joined_cluster
from marl_wrappers.experiments.run import BATCHES, ENVIRONMENT, Result, Run
from marl_wrappers.factory import closed_on_failure, wrap
from marl_wrappers.loops.executor import Phase
from marl_wrappers.rollouts.evaluation import play_in_vector
from marl_wrappers.rollouts.policy import Policies, by_name
from marl_wrappers.rollouts.ray_pool import RayRolloutPool
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.vector_sampler import VectorSampler
from marl_wrappers.vector.factory import make_vector

_NEW_EPISODES, _GLOBALS = range(2)


class LearnerRun(Run):
    """A round is one batch, or one episode of an evaluation.

    Open episodes are not saved. So training starts new ones after a resume, and after the heatup.
    """

    def _build(self) -> tuple[Environment, Player]:
        settings = self._settings
        self._options = WorkerOptions.of(factory_named("learner", settings.player))
        env = self._make_vector()
        made = self._make_player(env)
        expected, self._options = self._options, WorkerOptions.of(made.own)
        # A function shows the options of its learner only now, and they may ask for another vector.
        if (expected.make, expected.vector) != (self._options.make, self._options.vector):
            env.close()
            env = self._make_vector()
            made = self._make_player(env)
            self._options = WorkerOptions.of(made.own)
        check_learner(made.name, made.own, is_saved=settings.keep_checkpoints > 0)
        self._info_keys = self._options.info_keys(settings)
        refuse_overrides(env, ["step", "reset"], "a learner's run")
        refuse_overrides(env, ["infos"] if self._info_keys else [], "--info")
        labels = labels_of(env.possible_agents).values()
        self._return_columns = [f"return/{label}" for label in labels]
        self._single: Environment | None = None
        self._source: VectorSampler | RayRolloutPool | None = None
        self._source_phase: Phase | None = None
        self._evaluation: Iterator[Result] | None = None
        self._learned: dict[str, object] = {}
        """What `learn` has returned since the latest row."""
        return env, made

    def try_out(self, resuming: bool) -> None:
        super().try_out(resuming)
        self._options.batch_size().check(self._roster())
        if self._settings.ray_actors and not self._settings.evaluate:
            check_sendable(self._player.name, self._policies("train"))
            self._opened.enter_context(joined_cluster())

    def _make_vector(self) -> Environment:
        options = self._options.for_vector(self._settings)
        del options["vector_wrappers"]
        seed_globals(derive_seed(self._seed, ENVIRONMENT))
        return self._wrapped(make_vector(self._options.recipe(self._settings), **options))

    def _single_env(self) -> Environment:
        if self._single is None:
            seed_globals(derive_seed(self._seed, ENVIRONMENT))
            self._single = self._wrapped(self._options.recipe(self._settings)())
        return self._single

    def _wrapped(self, env: Environment) -> Environment:
        with closed_on_failure(env):
            wrapped = wrap(
                env,
                env_preprocess_wrappers=self._options.for_vector(self._settings)["vector_wrappers"],
            )
        return self._opened.enter_context(wrapped)

    @functools.cached_property
    def _evaluation_env(self) -> Environment:
        """A second vector, unless the first has no episodes of training to lose."""
        is_free = self._settings.evaluate or self._settings.ray_actors
        env = self._env if is_free else self._make_vector()
        env.freeze()
        return env

    def _roster(self) -> Roster:
        """It checks the policies, and tells who is seated."""
        policies = policies_of(self._player.own)
        return self._options.roster(self._env, policies, seed=0, records=True)

    @functools.cached_property
    def _seated(self) -> list[str] | None:
        """The names of the policies that play, or None if a matchmaker may choose any."""
        roster = self._roster()
        return None if roster.fixed is None else roster.names

    def _policies(self, phase: Phase) -> Policies:
        policies = policies_of(self._player.own)
        if phase == "heatup" or policies is None:
            return dict.fromkeys(self._roster().names)
        named = by_name(policies)
        return {name: named[name] for name in self._seated or named}

    def _play_round(self, phase: Phase) -> None:
        if phase != "eval":
            self._play_batch(phase)
            return
        result = self._play_against_opponent() if self._opponent else self._next_evaluated()
        self._record(phase, result["episode_length"], [result], {}, learned={})
        progress = self._progress
        goes_on = self._settings.evaluate and progress.episodes != self._settings.episodes
        if self._evaluation and not (progress.evaluations_due or goes_on):
            next(self._evaluation, None)  # it ends with a check of the info keys
            self._evaluation = None

    def _play_batch(self, phase: Phase) -> None:
        started = time.perf_counter()
        seed_globals(derive_seed(self._seed, BATCHES, self._progress.steps, _GLOBALS))
        self._player.set_phase(phase)
        batch = self._sample(phase)
        steps, tables = batch.env_steps, episode_tables(batch)
        self._learned |= checked_metrics(self._player.own.learn(batch))
        speed = steps / (time.perf_counter() - started)
        results = []
        for table in tables:
            infos = np.zeros((len(table.ids), 0)) if table.infos is None else table.infos
            columns = table.lengths, table.returns, table.wrapped_returns, infos
            for episode in zip(*(np.asarray(each).tolist() for each in columns), strict=True):
                results.append(self._result(speed, *episode))
        self._record(phase, steps, results, {}, self._learned)
        if results:
            self._learned = {}

    def _sample(self, phase: Phase) -> SampleBatch:
        if self._source is None or phase != self._source_phase:
            if isinstance(self._source, RayRolloutPool):
                self._source.close()
            seed = derive_seed(self._seed, BATCHES, self._progress.steps, _NEW_EPISODES)
            start = self._start_actors if self._settings.ray_actors else self._start_sampler
            self._source = start(self._policies(phase), seed)
            self._source_phase = phase
        else:
            self._source.set_policies(self._policies(phase))
        if isinstance(self._source, RayRolloutPool):
            self._source.load_state_dict(self._env.state_dict())
            gathered = self._source.sample()
            self._env.load_state_dict(self._source.state_dict())
            return gathered
        return self._source.next_batch()

    def _start_sampler(self, policies: Policies, seed: int) -> VectorSampler:
        self._seed_env(self._env, seed, is_first=not self._progress.steps)
        self._env.reset()
        roster = self._options.roster(self._env, policies, seed, records=True)
        size = self._options.batch_size()
        sampler = VectorSampler(stack_of(self._env), size, roster, 0, self._info_keys)
        sampler.key_watch.unsure &= not self._progress.rows  # the first rows have passed its check
        return sampler

    def _start_actors(self, policies: Policies, seed: int) -> RayRolloutPool:
        actors = self._settings.ray_actors or 0
        given: int | None = seed
        if not stack_of(self._env).layout.reseeds:  # as in `_seed_env`
            first = self._settings.seed + self._index * actors * self._env.num_envs
            given = None if self._progress.steps else first
        options = self._options.for_vector(self._settings) | self._options.sampling
        options["info_keys"] = self._info_keys
        self._opened.enter_context(joined_cluster())
        return self._opened.enter_context(
            RayRolloutPool(
                self._options.recipe(self._settings),
                policies,
                num_actors=actors,
                seed=given,
                **options,
            )
        )

    def _play_against_opponent(self) -> Result:
        """In a single environment, since the opponent may be an executor."""
        self._single_env().load_state_dict(self._env.state_dict())
        return self._play_episode("eval", self._is_first_evaluation())

    def _is_first_evaluation(self) -> bool:
        return not self._progress.evaluation_returns

    def _next_evaluated(self) -> Result:
        if self._evaluation is None:
            self._evaluation = self._evaluated()
        return next(self._evaluation)

    def _evaluated(self) -> Iterator[Result]:
        """The episodes that are due, in the order in which they begin."""
        progress = self._progress
        count = progress.evaluations_due or (
            (self._settings.episodes or sys.maxsize) - progress.episodes
        )
        env = self._evaluation_env
        env.load_state_dict(self._env.state_dict())
        for_env, for_globals, for_policies, _ = self._seeds_of_next_episode()
        self._seed_env(env, for_env, self._is_first_evaluation())
        seed_globals(for_globals)
        self._player.set_phase("eval")
        roster = self._options.roster(env, self._policies("eval"), for_policies, records=False)
        started = time.perf_counter()
        steps = 0
        for episode in play_in_vector(env, roster, count, self._info_keys, not progress.rows):
            steps += episode.length
            speed = steps / (time.perf_counter() - started)
            columns = episode.returns, episode.wrapped_returns, episode.infos.means()
            yield self._result(speed, episode.length, *(np.asarray(c).tolist() for c in columns))

    def _result(
        self, speed: float, length: int, raw: list[float], wrapped: list[float], infos: list[float]
    ) -> Result:
        """It has the entries of a loop's result, in their order. `_record` fills in the counts."""
        watch_for_zero_sum(self._settings, self._progress, raw)
        return {
            "episode_length": length,
            "mean_episode_return": sum(wrapped) / len(wrapped),
            "mean_raw_return": sum(raw) / len(raw),
            **dict(zip(self._return_columns, wrapped, strict=True)),
            "steps_per_second": speed,
            "episodes": None,
            "steps": None,
            **info_columns(self._info_keys, infos),
        }
