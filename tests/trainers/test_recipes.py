"""Runs the manual's recipes that need a trainer, and checks what they collect against OpenSpiel."""

import numpy as np
import pyspiel
import pytest

from tests.test_docs import BLOCK, ROOT

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")


def run(title):
    blocks = BLOCK.findall((ROOT / "docs" / "exports.md").read_text(encoding="utf-8"))
    (code,) = (code for _, name, code in blocks if name == title)
    namespace = {}
    exec(compile(code, title, "exec"), namespace)
    return namespace


def replayed_games(moves, rewards, dones):
    """Each move is legal, and each game ends when and how OpenSpiel says. Returns their number."""
    game = pyspiel.load_game("tic_tac_toe")
    state = game.new_initial_state()
    for move, reward, done in zip(moves, rewards, dones, strict=True):
        assert move in state.legal_actions()
        state.apply_action(int(move))
        assert (list(reward), done) == (state.rewards(), state.is_terminal())
        if done:
            state = game.new_initial_state()
    return sum(dones)


def test_torchrl_collects():
    made = run("collect_with_torchrl.py")
    steps, groups = made["steps"], made["env"].group_map

    def by_agent(*path):
        return np.concatenate([steps[*path[:-1], g, path[-1]].reshape(100, -1) for g in groups], 1)

    moves = by_agent("action")[by_agent("mask")]
    dones = steps["next", "done"].ravel().tolist()
    assert replayed_games(moves, by_agent("next", "reward"), dones) >= 11


def test_tianshou_collects():
    made = run("collect_with_tianshou.py")
    assert made["result"].n_collected_episodes == 20
    batches = [buffer[:] for buffer in made["collector"].buffer.buffers]
    assert sum(replayed_games(each.act, each.rew, each.done) for each in batches) == 20


def test_stable_baselines3_trains():
    model = run("train_with_sb3.py")["model"]
    assert model.num_timesteps == 4800
    assert {episode["l"] for episode in model.ep_info_buffer} == {25}
