import functools
import subprocess
import sys

import numpy as np
import pytest
import supersuit
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_same, by_agent, episode, returns
from tests.support.scripted import FORMS, Fixed, ScriptedAEC, ScriptedParallel


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_importing_loads_no_backend():
    backends = "{'pyspiel', 'pettingzoo', 'gymnasium', 'gym', 'ray', 'torch'}"
    code = f"import sys, marl_wrappers as mw; print({backends} & sys.modules.keys())\n"
    code += f"mw.make('openspiel:kuhn_poker'); print(sorted({backends} & sys.modules.keys()))"
    assert run_python(code).stdout.splitlines() == ["set()", "['gymnasium', 'pyspiel']"]


@pytest.mark.parametrize(
    ("module", "name", "package"),
    [
        ("pyspiel", "openspiel:chess", "open_spiel"),
        ("mpe2", "pettingzoo:mpe/simple-v3", ".[games]"),
        ("rlcard", "pettingzoo:classic/leduc_holdem-v4", ".[games]"),
        ("jumanji", "jumanji:Snake-v1", ".[jumanji]"),
        ("gym", "gym:CartPole-v1", "gym==0.26.2"),
        ("rware", "gymnasium:rware:rware-tiny-2ag-v2", "rware"),
    ],
)
@pytest.mark.sweep_except(lambda module: module in ("pyspiel", "rlcard"))
def test_a_missing_backend_names_the_install_command(module, name, package):
    code = f"import sys, marl_wrappers as mw; sys.modules['{module}'] = None; mw.make('{name}')"
    message = run_python(code).stderr.splitlines()[-1]
    assert message.startswith("ImportError")
    assert f"pip install '{package}'" in message


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("pettingzoo:classic/tictactoe-v2", "'classic/tictactoe-v3'"),
        ("pettingzoo:tictactoe", "'classic/tictactoe-v3'"),
        ("gymnasium:Cartpole-v1", "'CartPole-v1'"),
        ("open_spiel:kuhn_poker", "'openspiel'"),
        ("opnspiel:kuhn_poker", "Did you mean 'openspiel'"),
        ("kuhn_poker", "Did you mean 'openspiel:kuhn_poker'"),
        ("tests.support.scripted:Fixd", "Did you mean 'Fixed'"),
        ("", "backend:name"),
    ],
)
def test_an_unknown_id_suggests_near_matches(name, hint):
    with pytest.raises(ValueError, match=hint):
        mw.make(name)


def test_keywords_reach_the_backend_or_the_adapter():
    assert returns(mw.make("tests.support.scripted:Fixed", length=3))["agent_0"] == 3
    hanabi = mw.make("pettingzoo:classic/hanabi-v5", observation_type="minimal")
    assert hanabi.observation_spaces["player_0"].shape != (658,)
    with pytest.raises(TypeError, match="'observation_type' does not apply"):
        mw.wrap(Fixed(), observation_type="string")


def test_forms():
    assert mw.make("pettingzoo:classic/rps-v2").env_type is mw.EnvType.PARALLEL
    assert mw.make("pettingzoo:classic/rps_v2", env_type="sequential").env_type == "sequential"
    assert mw.make("gym:CartPole-v1", env_type="sequential").env_type == "sequential"
    with pytest.raises(ValueError, match="no parallel form"):
        mw.make("pettingzoo:classic/chess-v6", env_type="parallel")
    with pytest.raises(ValueError, match="no sequential form"):
        mw.wrap(mw.wrap(Fixed()), env_type="sequential")
    with pytest.raises(ValueError, match="'parallel' or 'sequential'"):
        mw.make("openspiel:chess", env_type="aec")


def test_wrap_and_make_point_to_each_other():
    with pytest.raises(TypeError, match="use make"):
        mw.wrap("openspiel:chess")
    with pytest.raises(TypeError, match="use wrap"):
        mw.make(Fixed())
    env = mw.wrap(Fixed())
    assert mw.wrap(env) is env
    with pytest.raises(ValueError, match="wrapped already"):
        mw.wrap(env, with_state=True)


@pytest.mark.parametrize("form", FORMS)
def test_supersuit_goes_beneath_the_adapter_and_ours_above(form):
    def make(entries):
        options = {"env_type": form, "max_cycles": 3, "env_preprocess_wrappers": entries}
        return mw.make("pettingzoo:sisl/pursuit", **options)

    plain = make(None)
    stacked = make(
        [
            (supersuit.dtype_v0, {"dtype": np.float64}),
            (supersuit.normalize_obs_v0, None),
            (supersuit.reward_lambda_v0, {"change_reward_fn": lambda r: 2 * r}),
            (lambda env: mw.FrameStack(env, 2), None),
            (mw.RewardLambda, {"function": lambda r: -r}),
        ]
    )
    for (ours, _), (base, _) in zip(episode(stacked), episode(plain), strict=True):
        for agent, (seen, reward, _) in by_agent(stacked, ours).items():
            base_seen, base_reward, _ = by_agent(plain, base)[agent]
            assert seen.observation.dtype == np.float64
            assert_same(
                (seen.observation[-1], reward), (base_seen.observation / 30, -2 * base_reward), 1e-5
            )


@pytest.mark.parametrize(
    ("backend", "entries", "message"),
    [
        (Fixed, [(mw.ClipReward, None), (supersuit.dtype_v0, {"dtype": float})], "before ours"),
        ("openspiel:kuhn_poker", [(supersuit.dtype_v0, {"dtype": float})], "cannot apply"),
        ("pettingzoo:mpe/simple-v3", [(supersuit.normalize_obs_v0, None)], "cannot apply"),
        ("pettingzoo:mpe/simple-v3", [(mw.NormalizeObservation, None)], "StandardizeObservation"),
        (lambda: Fixed(spaces.Discrete(2)), [(lambda env: None, None)], "not an environment"),
        (Fixed, [mw.ClipReward], "pairs"),
    ],
)
def test_an_entry_that_cannot_apply_is_an_error(backend, entries, message):
    with pytest.raises(ValueError, match=message):
        mw.make(backend, env_preprocess_wrappers=entries)


@pytest.mark.parametrize(
    "fail",
    [
        lambda factory: mw.make(factory, groups={"x": []}),
        lambda factory: mw.make(factory, env_preprocess_wrappers=[(mw.ClipAction, None)]),
        lambda factory: mw.make_vector(factory, 2, groups={"x": []}),
        lambda factory: mw.RolloutWorker(factory, groups={"x": []}),
        lambda factory: mw.RolloutWorker(factory, {"nobody": None, "else": None}),
    ],
)
def test_a_backend_is_closed_when_making_the_environment_fails(fail):
    raw = ScriptedParallel()
    with pytest.raises(ValueError, match=r"groups|continuous|policy"):
        fail(lambda: raw)
    assert raw.closes == 1


def test_a_backend_is_closed_when_it_lacks_the_form():
    raw = ScriptedAEC()
    with pytest.raises(ValueError, match="no parallel form"):
        mw.make(lambda: raw, env_type="parallel")
    assert raw.closes == 1


@pytest.mark.parametrize("name", ["games.py", "games.py:Race"])
def test_a_file_name_is_no_id(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "games.py").touch()
    with pytest.raises(ValueError, match=r"without the \.py"):
        mw.make(name)


def test_a_factorys_keyword_with_the_name_of_an_option_of_ours_can_be_bound():
    def cart(max_agents=1):
        return mw.make("gymnasium:CartPole-v1", max_episode_steps=max_agents).environment

    with pytest.raises(TypeError, match=r"functools\.partial\(factory, max_agents=\.\.\.\)"):
        mw.make(cart, max_agents=3)
    assert mw.make(functools.partial(cart, max_agents=3)).environment.spec.max_episode_steps == 3
