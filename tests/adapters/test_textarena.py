"""TextArena's games beside their raw selves. None of these tests uses the network."""

# ruff: noqa: NPY002

import functools
import random
import re
import sys

import numpy as np
import pyspiel
import pytest
import textarena
from typer.testing import CliRunner

import marl_wrappers as mw
from examples import text_game
from marl_wrappers.adapters.registry import known_ids
from marl_wrappers.cli.app import app
from marl_wrappers.experiments import collect, load_run, run_experiment
from marl_wrappers.testing import check_environment

TIC_TAC_TOE = "textarena:TicTacToe-v0"
GAMES = {
    "2048-v0": 1,
    "Blackjack-v0": 1,
    "FifteenPuzzle-v0": 1,
    "FrozenLake-v0": 1,
    "TicTacToe-v0": 2,
    "TicTacToe-v0-train": 2,
    "ConnectFour-v0": 2,
    "KuhnPoker-v0": 2,
    "GameOfPureStrategy-v0": 2,
    "IteratedRockPaperScissors-v0": 2,
    "SimpleNegotiation-v0": 2,
    "TwoDollar-v0": 2,
    "ThreePlayerTicTacToe-v0": 3,
    "LiarsDice-v0": 4,
    "Snake-v0": 4,
    "SecretMafia-v0": 6,
}


def answer(prompt):
    """One of the moves in brackets near the end of a prompt. Some of them are invalid."""
    offered = re.findall(r"\[(?!GAME|Player)[^\[\]\n]{1,25}\]", prompt[-500:])
    return random.Random(prompt).choice(offered or ["I pass."])


def answers(seen):
    return [answer(prompt) for prompt in seen.observation]


def raw_episode(name, players, seed):
    """Each prompt with its player, the results and the final infos."""
    game = textarena.make(name)
    game.reset(players, seed)
    prompts = []
    done = False
    while not done:
        player, prompt = game.get_observation()
        prompts.append((f"player_{player}", prompt))
        done, _ = game.step(answer(prompt))
    return prompts, *({f"player_{n}": each[n] for n in each} for each in game.close())


def our_episode(env, timestep):
    prompts = []
    results = {}
    while True:
        prompt, _, terminal = timestep.observation
        if terminal:
            assert timestep.discount == 0
            results[env.current_agent] = timestep.reward
        else:
            assert timestep.reward == 0
            prompts.append((env.current_agent, prompt))
        if timestep.last():
            return prompts, results, env.infos
        timestep = env.step(None if terminal else answer(prompt))


def global_states():
    return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]


@pytest.mark.parametrize(("name", "players"), GAMES.items())
def test_whole_episodes_equal_the_raw_games(name, players):
    env = mw.make(f"textarena:{name}", num_players=players)
    assert env.possible_agents == [f"player_{n}" for n in range(players)]
    for seed in (1, 2, 3):  # on one environment, while the raw game is new each time
        prompts, results, infos = raw_episode(name, players, seed)
        before = global_states()
        ours = our_episode(env, env.reset(seed))
        assert ours == (prompts, pytest.approx(results), infos)
        assert global_states() == before


def test_an_invalid_move_gets_one_retry_and_the_second_loses():
    env = mw.make(TIC_TAC_TOE)
    env.reset()
    retry = env.step("")
    assert env.current_agent == "player_0" and "invalid move" in retry.observation.observation
    env.step("[4]")
    env.step("[4]")
    closings = [env.step("🎲\0"), env.step(None)]
    assert [each.reward for each in closings] == [1, -1] and closings[1].last()
    assert [info["invalid_move"] for info in env.infos.values()] == [False, True]
    assert "🎲\0" in closings[0].observation.observation  # a final view is up to date


@pytest.mark.parametrize(
    "make", [lambda: mw.make(TIC_TAC_TOE), lambda: mw.wrap(textarena.make("TicTacToe-v0"))]
)
def test_no_transcript_reaches_the_next_episode(make):
    env = make()
    game = env.environment
    first = env.reset().observation.observation
    assert "a remark" in env.step("a remark [4]").observation.observation
    assert env.reset().observation.observation == first
    assert env.environment is game and env.infos == {}


@pytest.mark.parametrize("limit", [3, 100])
def test_no_player_sees_anothers_private_messages(limit):
    env = mw.TimeLimit(mw.make("textarena:IteratedRockPaperScissors-v0"), limit)
    timestep = env.reset(0)
    shown = {"player_0": "", "player_1": ""}
    for agent in env.agent_iter():
        shown[agent] += timestep.observation.observation + str(env.infos.get(agent))
        if not timestep.last():
            timestep = env.step(f"[rock] is the secret of {agent}")
    assert timestep.discount == (limit == 3)
    for agent, other in (shown, reversed(shown)):
        assert f"secret of {agent}" in shown[agent]
        assert f"secret of {other}" not in shown[agent]


def test_looking_out_of_turn_consumes_nothing():
    prompts, *_ = raw_episode("TwoDollar-v0", 2, 1)
    env = mw.to_pettingzoo("textarena:TwoDollar-v0")
    env.reset(seed=1)
    for agent, prompt in prompts:
        assert {each: env.observe(each) for each in env.agents}[agent] == prompt
        env.step(answer(prompt))
    assert all(env.terminations.values())


def test_a_policy_gets_all_waiting_prompts_in_one_call():
    calls = []

    def model(seen):
        calls.append(list(seen.observation))
        return text_game.first_free(seen)

    mw.evaluate(mw.make_vector(TIC_TAC_TOE, 6), model, episodes=6)
    assert [len(prompts) for prompts in calls[:7]] == [6] * 7
    assert all(type(prompt) is str for prompts in calls for prompt in prompts)


def test_rows_are_independent_and_repeat_with_any_number_of_workers():
    def prompts(timestep):
        return timestep.observation.observation.tolist()

    def play(workers):
        with mw.make_vector("textarena:KuhnPoker-v0", 3, workers) as env:
            timesteps = [env.reset([5, 6, 7])]
            for _ in range(30):
                random.random()  # the caller's own draws change nothing
                timesteps.append(env.step(answers(timesteps[-1].observation)))
        assert sum(timestep.step_type[0] == 2 for timestep in timesteps) > 1
        return list(map(prompts, timesteps))

    together = play(0)
    assert together == play(2)
    for row, seed in enumerate([5, 6, 7]):
        raw = [prompt for _, prompt in raw_episode("KuhnPoker-v0", 2, seed)[0]]
        assert [step[row] for step in together[: len(raw)]] == raw


class LateDraws(textarena.Env):
    """Only a valid move draws, and it draws from both generators."""

    def reset(self, num_players, seed=None):
        self.state = textarena.SinglePlayerState(num_players, seed)
        self.state.reset({}, lambda player_id, game_state: "Say [roll].")

    def step(self, action):
        if action == "[roll]":
            kind = textarena.ObservationType.GAME_MESSAGE
            self.state.add_observation(f"{random.random()} {np.random.random()}", kind)
        else:
            self.state.set_outcome(0)
        return self.state.step()


@pytest.mark.parametrize(
    ("make", "roll"),
    [
        (lambda: mw.make("textarena:PigDice-v0"), "[roll]"),
        (
            lambda: mw.wrap(textarena.wrappers.LLMObservationWrapper(LateDraws()), num_players=1),
            "[roll]",
        ),
    ],
)
def test_a_first_episode_without_a_draw_does_not_end_the_private_generators(make, roll):
    env = make()
    timestep = env.reset()
    while not timestep.last():
        timestep = env.step("no move")
    before = global_states()

    def rolls():
        env.reset(0)
        return [env.step(roll).observation.observation for _ in range(5)]

    assert rolls() == rolls()
    assert global_states() == before


def test_a_game_that_draws_when_it_is_made_follows_the_seed():
    def first_prompts():
        env = mw.make("textarena:Taboo-v0", num_players=4)
        return [env.reset(seed).observation.observation for seed in (0, 1, 2)]

    prompts = first_prompts()
    assert prompts == first_prompts() and len(set(prompts)) > 1


def test_a_snapshot_repeats_its_future_in_another_environment():
    env, other = mw.make("textarena:KuhnPoker-v0"), mw.make("textarena:KuhnPoker-v0")
    env.reset(3)
    timestep = env.step("[bet]")
    saved = env.snapshot()
    future = our_episode(env, timestep), our_episode(env, env.step(None))
    for each in (env, other):
        again = our_episode(each, each.restore(saved)), our_episode(each, each.step(None))
        assert again == future


def test_keywords_and_the_games_own_wrappers_hold_in_every_episode():
    wrappers = [(textarena.wrappers.LLMObservationWrapper, None)]
    env = mw.make("textarena:KuhnPoker-v0-raw", max_rounds=7, env_preprocess_wrappers=wrappers)
    for _ in range(2):
        assert env.reset().observation.observation.count("round 1 out of 7") == 1
    with pytest.raises(ValueError, match=r"would not last.*as a keyword"):
        env.set_attr("max_rounds", 2)


def test_num_players_goes_to_a_factory_that_takes_it():
    poker = mw.make(
        lambda **rules: pyspiel.load_game("kuhn_poker", {"players": rules["num_players"]}),
        num_players=3,
    )
    dice = mw.make(lambda: textarena.make("LiarsDice-v0"), num_players=3)
    assert len(poker.possible_agents) == len(dice.possible_agents) == 3


def played():
    game = textarena.make("TicTacToe-v0")
    game.reset(2)
    return game


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mw.make("textarena:TicTacTo-v0"), "Did you mean 'TicTacToe-v0'"),
        (lambda: mw.make("textarena:TicTacToe-v0-raw"), "without '-raw'"),
        (lambda: mw.make("textarena:2048-v0").reset(), "num_players=2: .*has to be 1"),
        (lambda: mw.make(TIC_TAC_TOE, num_players=0), "num_players must be an integer"),
        (lambda: mw.make(TIC_TAC_TOE, num_players=10**9), "at most 1024"),
        (lambda: mw.make(TIC_TAC_TOE).reset(options={"a": 1}), "takes none"),
        (lambda: mw.wrap(played()), "has been reset before"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("game", ["Wordle", "Hangman", "SpellingBee", "Debate", "GuessWho"])
def test_a_game_that_needs_the_network_is_refused_before_its_import(game, monkeypatch):
    monkeypatch.setitem(sys.modules, f"textarena.envs.{game}.env", None)  # an import would fail
    with pytest.raises(ValueError, match="allow_network=True"):
        mw.make(f"textarena:{game}-v0")
    assert f"textarena:{game}-v0" not in known_ids()


def test_allow_network_makes_such_a_game(monkeypatch):
    monkeypatch.setattr(textarena.agents, "OpenRouterAgent", lambda **_: lambda prompt: "Yes")
    env = mw.make("textarena:TwentyQuestions-v0", num_players=1, allow_network=True)
    env.reset(0)
    assert env.step("Is it alive?").observation.observation.endswith("Yes")


@pytest.mark.parametrize("arguments", [{"theme": "animals"}, {"allow_network": "no"}])
def test_typing_its_arguments_does_not_import_such_a_game(arguments, monkeypatch, tmp_path):
    imported = []

    class Watcher:
        @staticmethod
        def find_spec(name, *_):
            if name.startswith("textarena.envs.Wordle"):
                imported.append(name)
                raise ImportError(name)

    monkeypatch.setattr(sys, "meta_path", [Watcher, *sys.meta_path])
    with pytest.raises(ValueError, match="allow_network=True"):
        run_experiment("textarena:Wordle-v0", output_dir=tmp_path, env_args=arguments)
    assert not imported


@pytest.mark.parametrize(
    "named",
    [
        {"env_args": {"num_players": 1, "allow_network": True}},
        {
            "env_args": {"num_players": 1},
            "curriculum": {
                "measure": "progress",
                "thresholds": [0.5],
                "parameters": {"allow_network": [True, True]},
            },
        },
    ],
    ids=["argument", "lesson"],
)
def test_a_stored_run_needs_trust_to_use_the_network(named, monkeypatch, tmp_path):
    services = []

    def service(**_):
        services.append("made")
        return lambda prompt: "Yes"

    monkeypatch.setattr(textarena.agents, "OpenRouterAgent", service)
    game = "textarena:TwentyQuestions-v0"
    run = functools.partial(run_experiment, game, output_dir=tmp_path, run_id="a")
    run(episodes=1, **named)
    services.clear()
    for opening in (
        lambda: load_run(tmp_path / "a"),
        lambda: run(resume=True),
        lambda: collect(game, tmp_path / "a.npz", steps=1, from_run=tmp_path / "a"),
    ):
        with pytest.raises(ValueError, match=r"only its files name: .*allow_network=.*--trust"):
            opening()
    assert not services
    assert run(resume=True, episodes=2, **named)[0].episodes == 2
    load_run(tmp_path / "a", trust=True)[0].close()
    assert services


def test_a_policy_remembers_text_as_it_is():
    class Notes(mw.Policy):
        fixed_shape = True

        def initial_memory(self):
            return "new"

        def act(self, seen, context):
            notes = [f"{note} move\0" for note in context.memory]
            return mw.Decision(["pass"] * len(notes), notes)

    with mw.RolloutWorker(TIC_TAC_TOE, Notes(), rollout_fragment_length=2) as worker:
        assert worker.sample()["default"]["memory"].tolist() == ["new", "new move\0"]


def test_a_column_of_unequal_rows_is_named():
    def model(seen):
        return ["[4]", "[4]"], {"tokens": [[7], [7, 8]]}

    with (
        mw.RolloutWorker(TIC_TAC_TOE, model, num_envs=2) as worker,
        pytest.raises(ValueError, match=r"\['tokens'\] of policy 'default'.*Pad the rows"),
    ):
        worker.sample()


@pytest.mark.parametrize(("name", "players"), [("TicTacToe-v0", 2), ("LiarsDice-v0", 3)])
def test_the_conformance_checks(name, players):
    report = check_environment(f"textarena:{name}", max_steps=20, num_players=players)
    assert report.passed and not report.warnings, str(report)


def test_the_commands(tmp_path):
    def output(*arguments):
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.output
        return result.output

    assert TIC_TAC_TOE in output("list", "textarena").split()
    assert "str ()" in output("inspect", TIC_TAC_TOE)
    options = "--env-args", "num_players=3", "--episodes", "2", "--output-dir", str(tmp_path)
    output("run", "textarena:ThreePlayerTicTacToe-v0", *options)
    (table,) = tmp_path.rglob("episodes.csv")
    assert len(table.read_text().splitlines()) == 3


def test_the_example(capsys):
    text_game.main()
    _, better, worse = (line.split() for line in capsys.readouterr().out.splitlines())
    assert better[-4:] == ["16", "0", "0", "16"] and worse[-4:] == ["0", "0", "16", "16"]
