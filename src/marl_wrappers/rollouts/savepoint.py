"""Undoes a change that was interrupted half way, as by Ctrl-C."""


class Savepoint:
    """The attributes of some objects. It serves code that replaces those or appends to lists."""

    def __init__(self, *objects: object) -> None:
        self._attributes = [(each, dict(vars(each))) for each in objects]
        self._lengths = [
            (value, len(value))
            for _, attributes in self._attributes
            for value in attributes.values()
            if type(value) is list
        ]

    def restore(self) -> None:
        for each, attributes in self._attributes:
            vars(each).update(attributes)
        for values, length in self._lengths:
            del values[length:]
