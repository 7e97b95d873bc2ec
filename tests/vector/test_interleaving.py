"""Random calls and lost workers under random wrappers, against a plain model of each row."""

import copy
import pickle
import random
import re
import warnings

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.core.environment import stack_of
from tests.support import restart_model as model
from tests.support.fragile import AGENTS, SALTS, Copied, Restless, Turns, kill
from tests.support.playing import assert_same

ROWS = 4
SHARES = [range(2), range(2, 4)]
CALLS = {"step": 10, "step_some": 2, "reset_some": 1, "reset": 0.4, "set_attr": 3, "look": 4}
CALLS |= {"snapshot": 1.5, "restore": 1.5}


class Trial:
    """Each call acts on the vector, then lets `notice` lose rows, and then acts on the model."""

    def __init__(self, seed, caught):
        self.rng = rng = random.Random(seed)
        self.game = [Copied, Turns, Restless][seed % 3]
        parts = [model.Stack, model.Delay, model.Double, model.Flip, model.Sticky, model.Limit]
        if self.game is Copied:
            parts += [model.Skip, model.Skip, model.Limit]
        stack = rng.sample(parts, rng.randint(0, 4))
        split = rng.randint(0, len(stack))
        inside, around = stack[:split], stack[split:]
        options = {"restart": True, "copy": rng.random() < 0.4, "timeout": 30}
        self.log = [self.game.__name__, inside, around, options]
        self.rows = [model.Row(self.game is Turns, inside, around) for _ in range(ROWS)]
        wrappers = [part.wrapper for part in inside]
        self.env = mw.make_vector(self.game, ROWS, 2, env_preprocess_wrappers=wrappers, **options)
        for wrapper, settings in (part.wrapper for part in around):
            self.env = wrapper(self.env, **settings)
        self.arrays = stack_of(self.env)
        self.caught = caught
        self.doomed = set()
        self.salts = set()
        self.saved = []
        self.held = None, None
        self.restarts = 0

    def play(self, rounds, calls):
        self.reset()
        for _ in range(rounds):
            self.doom()
            for name in self.rng.choices(list(CALLS), list(CALLS.values()), k=calls):
                self.log.append(name)
                getattr(self, name)()
                self.compare()

    def doom(self):
        share = self.rng.choice(SHARES)
        pid = self.env.call("pid")[share.start]
        self.notice()
        if share in self.doomed:
            return
        if self.game is Restless or self.rng.random() < 0.6:
            kill(pid)
        else:
            self.env.call("arm", "step reset", rows=share)
        self.doomed.add(share)
        self.log.append(f"doom {share}")

    def notice(self):
        """Each fault causes one restart, and nothing else causes any."""
        while self.caught:
            message = str(self.caught.pop().message)
            share = SHARES[int(re.search(r"Restarting.*rows (\d)", message)[1]) // 2]
            assert share in self.doomed, f"A restart without a fault: {message}"
            self.doomed.remove(share)
            self.restarts += 1
            for row in share:
                self.rows[row].boundary.lost = True

    def step(self):
        chosen, actions = self.actions(ROWS)
        given = actions if self.game is Turns else {"agent": actions}
        if self.rng.random() < 0.3:
            self.env.send(given)
            self.hold(self.env.recv())
        else:
            self.hold(self.env.step(given))
        self.follow(range(ROWS), chosen)
        ended = [(n, row.latest.moves) for n, row in enumerate(self.rows) if row.latest.kind == 2]
        assert [each[:2] for each in self.env.finished_episodes] == ended

    def step_some(self):
        if self.game is not Restless:
            rows = self.some_rows()
            chosen, actions = self.actions(len(rows))
            self.hold(None)
            self.arrays.step([actions], np.array(rows))
            self.follow(rows, chosen)

    def reset_some(self):
        rows = self.some_rows()
        self.hold(None)
        self.arrays.reset(None, np.array(rows))
        self.follow(rows, [None] * len(rows))

    def reset(self):
        seeds = self.rng.sample(range(SALTS), ROWS)
        self.hold(self.env.reset(seed=seeds))
        self.notice()
        self.salts.update(seeds)
        for row, seed in zip(self.rows, seeds, strict=True):
            row.reset(seed)

    def set_attr(self):
        name, value = self.rng.choice(["level", "bonus"]), self.rng.randint(2, 99)
        rows = None if self.game is Restless else self.some_rows()
        self.env.set_attr(name, value, rows)
        self.notice()
        for row in rows or range(ROWS):
            self.rows[row].attributes[name] = value

    def look(self):
        infos, agents = self.env.infos, self.env.agents
        attributes = {name: self.env.call(name) for name in ("level", "bonus")}
        self.notice()
        self.compare()
        assert agents == [[AGENTS[agent] for agent in row.agents()] for row in self.rows], "agents"
        assert infos == [dict.fromkeys(AGENTS, row.info()) for row in self.rows], "infos"
        for name, values in attributes.items():
            assert values == [row.attributes[name] for row in self.rows], name

    def snapshot(self):
        snapshot = pickle.loads(pickle.dumps(self.env.snapshot()))
        self.notice()
        self.saved.append((snapshot, copy.deepcopy((self.rows, self.salts))))

    def restore(self):
        if not self.saved:
            return
        snapshot, state = self.rng.choice(self.saved)
        self.hold(self.env.restore(snapshot))
        self.notice()
        before, (self.rows, self.salts) = self.rows, copy.deepcopy(state)
        if self.game is not Copied:
            for row, old in zip(self.rows, before, strict=True):
                row.attributes.update(old.attributes)

    def some_rows(self):
        return sorted(self.rng.sample(range(ROWS), self.rng.randint(1, ROWS - 1)))

    def actions(self, count):
        chosen = self.rng.choices(range(3), k=count)
        return chosen, np.array(chosen if self.game is Turns else [[each] * 2 for each in chosen])

    def hold(self, timestep):
        self.held = timestep, copy.deepcopy(timestep)

    def follow(self, rows, actions):
        """An action of None resets. The model takes a new episode's seed from the vector."""
        self.notice()
        step = self.arrays.awaiting()
        for number, action in zip(rows, actions, strict=True):
            row = self.rows[number]
            if action is None or row.latest.kind == model.LAST:
                salt = int(step.blocks[0].observation[number].flat[0])
                assert salt not in self.salts, "An episode is played again."
                self.salts.add(salt)
                row.reset(salt)
            else:
                row.step(action, step.agent[number] if self.game is Turns else None)

    def compare(self):
        if self.held[0] is not None:
            assert_same(*self.held)
        step = self.arrays.awaiting()
        (block,) = step.blocks
        for number, row in enumerate(self.rows):
            assert (step.step_type[number], step.moves[number]) == (
                row.latest.kind,
                row.latest.moves,
            )
            for agent, entry in row.latest.entries.items():
                place = number if self.game is Turns else (number, agent)
                assert self.game is not Turns or step.agent[number] == agent
                found = block.reward[place], block.terminal[place], block.discount[place]
                assert found == (entry.reward, entry.terminal, entry.discount)
                assert np.all(block.observation[place] == entry.seen)


def run_trial(seed, rounds=4, calls=16):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "Restarting")
        trial = Trial(seed, caught)
        with trial.env:
            try:
                trial.play(rounds, calls)
            except Exception as error:
                error.add_note(f"After {trial.log}")
                raise
    return trial.restarts


@pytest.mark.timeout(120)
@pytest.mark.parametrize("seed", [0, 1, 5, 6])
@pytest.mark.sweep_except(lambda seed: seed == 1)
def test_every_row_is_what_the_model_says(seed):
    assert run_trial(seed) >= 2
