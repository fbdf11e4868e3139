"""`python -m forebay`."""

from forebay._cli import main

main(prog_name="forebay")
