"""Plays the scenarios on a released commit and on this tree, and lists every one that differs.

Values, dtypes, types and the order of keys must all be equal. Only merged statistics may differ,
in their last bits, since those depend on the order of a sum.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

RELEASE = "be8adea"
ROOT = Path(__file__).parents[2]


def differences(old, new, place):
    if type(old) is not type(new):
        yield f"{place}: {type(old).__name__} became {type(new).__name__}"
    elif isinstance(old, dict):
        if list(old) != list(new):
            yield f"{place}: the keys {list(old)} became {list(new)}"
        for key in old.keys() & new.keys():
            yield from differences(old[key], new[key], f"{place}[{key!r}]")
    elif isinstance(old, list):
        if len(old) != len(new):
            yield f"{place}: {len(old)} entries became {len(new)}"
        for index, pair in enumerate(zip(old, new, strict=False)):
            yield from differences(*pair, f"{place}[{index}]")
    elif not equal(np.asarray(old), np.asarray(new), exactly="['statistics']" not in place):
        yield f"{place}: {old!r} became {new!r}"


def equal(old, new, exactly):
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if exactly:
        return np.array_equal(old, new, equal_nan=old.dtype.kind == "f")
    return np.allclose(old, new, rtol=1e-12, atol=1e-12)


def start(source, output):
    command = [sys.executable, "-m", "tests.release.scenarios", output]
    variables = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{ROOT}"}
    return subprocess.Popen(command, cwd=ROOT, env=variables | {"SDL_VIDEODRIVER": "dummy"})


def results(source, output):
    imported, found = pickle.loads(output.read_bytes())
    assert Path(imported).is_relative_to(source), f"{imported} was imported, and not {source}"
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sides = [(Path(folder, "src"), Path(folder, "old")), (ROOT / "src", Path(folder, "new"))]
        processes = [start(*side) for side in sides]
        exit_codes = [process.wait() for process in processes]
        if any(exit_codes):
            return "The scenarios did not run to their end."
        old, new = (results(*side) for side in sides)
    failed = 0
    for name in old:
        if difference := next(differences(old[name], new[name], name), None):
            failed += 1
            print(difference[:600])
    print(f"{len(old) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
