"""What the commands share in reading their arguments. Only click is imported, since `--help` loads this."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


class NoAnswer(click.ClickException):
    """Bad input or a failure, in a command whose exit code 1 is an answer."""

    exit_code = 2


def seconds_option(name: str, default: float, help: str, least: float = 0.1) -> Callable[[F], F]:
    def check(context: click.Context, parameter: click.Parameter, value: float) -> float:
        if not least <= value <= 60:  # `FloatRange` lets nan through
            raise click.BadParameter(f"must be from {least} to 60 seconds.")
        return value

    return click.option(name, type=float, default=default, show_default=True, callback=check, help=help)


def source_options(command: F) -> F:
    command = seconds_option("--timeout", 2.0, "Seconds to wait for a process to answer.")(command)
    command = click.option("--fleet-name", metavar="NAME", help="The fleet's name, if it has one.")(command)
    return click.option(
        "--fleet",
        metavar="[URL]",
        is_flag=False,
        flag_value="",
        help="Show a whole fleet, through its Redis or Valkey. Without a URL: that of FOREBAY_FLEET_URL,"
        " or else the fleet of this machine.",
    )(command)
