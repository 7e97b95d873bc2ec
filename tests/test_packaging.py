"""The version, and what a wheel brings to a user."""

import json
import re
import zipfile
from pathlib import Path

from hatchling.build import build_wheel

import marl_wrappers as mw
from marl_wrappers.experiments import run_experiment

ROOT = Path(__file__).parent.parent


def test_the_wheel_has_this_version_the_types_and_nothing_but_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        names = set(wheel.namelist())
    about = {
        name for name in names if name.startswith(f"marl_wrappers-{mw.__version__}.dist-info/")
    }
    source = ROOT / "src"
    modules = {path.relative_to(source).as_posix() for path in source.rglob("*.py")}
    stubs = {path.relative_to(source).as_posix() for path in source.rglob("*.pyi")}
    assert "marl_wrappers/__init__.pyi" in stubs
    assert names - about == modules | stubs | {"marl_wrappers/py.typed"}


def test_the_changelog_begins_with_this_version():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (.*)$", changelog, re.MULTILINE)[0] == mw.__version__


def test_a_run_records_this_version(tmp_path):
    (summary,) = run_experiment("openspiel:kuhn_poker", output_dir=tmp_path, episodes=1)
    record = json.loads((summary.folder / "settings.json").read_bytes())
    assert record["versions"]["marl-wrappers"] == mw.__version__
