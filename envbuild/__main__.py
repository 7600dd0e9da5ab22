"""Runs the command line for `python -m envbuild`."""

from envbuild.cli import main

main()
