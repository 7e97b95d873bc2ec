"""Released names and signatures must keep working, so any change to them has to be deliberate.

After adding to the API, refresh the list with `python -m tests.test_public_api`.
"""

import inspect
from pathlib import Path

from docs.hooks import public_members, public_objects, undocumented

PINNED = Path(__file__).with_name("public_api.txt")


def signature(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, (Exception, str))):
        return ""
    found = inspect.signature(value.__init__ if overrides_init(value) else value)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature([each for each in parameters if each.name != "self"]))


def overrides_init(value):
    return inspect.isclass(value) and inspect.isfunction(value.__init__)


def public_api():
    lines, public = [], {value for _, _, value in public_objects()} | {ValueError, RuntimeError}
    for module, name, value in public_objects():
        lines.append(f"{module}.{name}{signature(value)}")
        bases = [base for base in getattr(value, "__mro__", ())[1:] if base in public]
        inherited = public_members(bases[0]) if bases else {}
        lines += [f"    is a {base.__name__}" for base in bases[:1]]
        for member_name, member in sorted(public_members(value).items()):
            if member_name not in inherited:
                lines.append(f"    .{member_name}{signature(member)}")
    return "\n".join(lines) + "\n"


def test_names_and_signatures_are_pinned():
    assert public_api() == PINNED.read_text(encoding="utf-8")


def test_the_docs_build_notices_missing_docstrings():
    class Bare:
        def method(self):
            pass

    Bare.__module__ = "marl_wrappers.example"
    assert list(undocumented("Bare", Bare)) == ["Bare", "Bare.method"]


if __name__ == "__main__":
    PINNED.write_text(public_api(), encoding="utf-8")
