"""The proxy as a process: its log, its limit on open files, its pidfile and its Unix user."""

import logging
import os
import pwd
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forebay._errors import ConfigError
from forebay._observe.log import logger
from forebay._proxy.config import ProxyConfig

SPARE_FILES = 512  # for logins in progress and cancel requests, beyond max_client_conn
_OWN_FILES = 64


def open_log(config: ProxyConfig) -> None:
    """Again at each reload, which lets the file be rotated."""
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if config.logfile:
        try:
            handlers.append(logging.FileHandler(config.logfile, encoding="utf-8"))
        except OSError as error:
            raise ConfigError(f"cannot write {config.logfile}: {error.strerror}; change logfile") from None
    logging.basicConfig(
        format="%(asctime)s [%(process)d] %(levelname)s %(message)s", handlers=handlers, force=True
    )
    logger.setLevel(logging.DEBUG if config.verbose else logging.INFO)


def room_for_clients(config: ProxyConfig) -> tuple[int, int]:
    """Raise the limit on open files. Returns how many clients fit, and how many with those logging in."""
    own = 2 * config.max_connections + _OWN_FILES  # each server socket may have a cancel request
    wanted = own + config.max_client_conn + SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return config.max_client_conn, config.max_client_conn + SPARE_FILES
    room = max(soft - own, soft // 2)
    clients = min(config.max_client_conn, room - room // 16)
    if clients < config.max_client_conn:
        logger.warning(
            "the limit of %d open files leaves room for %d clients, not max_client_conn = %d; "
            "raise it to %d (ulimit -n, or LimitNOFILE=)",
            *(soft, clients, config.max_client_conn, wanted),
        )
    return clients, room


def become(user: str) -> None:
    if not user:
        return
    try:
        account = pwd.getpwnam(user)
        if account.pw_uid != os.getuid():
            os.initgroups(user, account.pw_gid)
            os.setgid(account.pw_gid)
            os.setuid(account.pw_uid)
            os.environ["HOME"] = account.pw_dir
    except (KeyError, PermissionError):
        raise ConfigError(
            f"cannot become the Unix user {user!r}; start as root or as that user, or remove the setting user"
        ) from None


@contextmanager
def pidfile(path: str) -> Iterator[None]:
    if not path:
        yield
        return
    file = Path(path).absolute()
    with suppress(OSError, ValueError, OverflowError):
        if 0 < (pid := int(file.read_text())) != os.getpid():
            os.kill(pid, 0)
            raise ConfigError(f"{path} names process {pid}, which is running; stop it, or change pidfile")
    try:
        file.write_text(f"{os.getpid()}\n")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; change pidfile") from None
    try:
        yield
    finally:
        file.unlink(missing_ok=True)
