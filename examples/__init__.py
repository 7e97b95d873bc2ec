"""A package, since Flatland installs one of this name that would hide a plain folder."""
