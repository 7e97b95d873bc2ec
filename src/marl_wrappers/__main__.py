"""`python -m marl_wrappers` is the `marl-wrappers` command."""

from marl_wrappers.cli.app import main

if __name__ == "__main__":
    main()
