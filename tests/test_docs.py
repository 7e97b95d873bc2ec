"""Runs every code block of the README and the docs, page by page, in an empty folder.

A page's `python` blocks share one namespace. A block with `title="name"` is a file that later
blocks can use. `bash` blocks run with this environment's commands on the path. `text` is output.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
RUNNER = """
import json, subprocess, sys, pathlib
namespace = {"__name__": "__main__"}
sys.path.insert(0, "")
for number, (language, title, code) in enumerate(json.loads(sys.argv[1]), 1):
    if title:
        pathlib.Path(title).write_text(code)
    elif language == "python":
        exec(compile(code, f"<block {number}>", "exec"), namespace)
    elif language == "bash":
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
"""


def without_setup(code):
    """Turns commands that install or that run this suite into dry runs."""
    code = re.sub(r"^make ", f"make --dry-run -C '{ROOT}' ", code, flags=re.MULTILINE)
    dry_install = f"cd '{ROOT}' && python -m pip install --dry-run --no-deps --no-build-isolation"
    return re.sub(r"^pip install (.*?)( +#.*)?$", rf"({dry_install} \1)", code, flags=re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    for language, title, code in blocks:
        assert title or language in ("python", "bash", "text"), f"this would not run:\n{code}"
    blocks = [
        (kind, title, without_setup(code) if kind == "bash" else code)
        for kind, title, code in blocks
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [sys.executable, "-c", RUNNER, json.dumps(blocks)],
        cwd=tmp_path,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
