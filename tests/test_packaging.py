"""What users install works away from the checkout, with none of the extras."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

pytestmark = pytest.mark.timeout(300)

_LEAKY = ("PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in _LEAKY}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(pytestconfig, tmp_path_factory):
    """A copy of the working tree, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("source") / "forebay"
    shutil.copytree(pytestconfig.rootpath, copy, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache"))
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built through the source distribution, as a release is."""
    directory = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, cwd=source)
    (path,) = directory.glob("*.whl")
    return path


@pytest.fixture
def git_url(source):
    if not shutil.which("git") and not os.environ.get("CI"):
        pytest.skip("git is not on PATH")
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", *identity, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


def test_the_wheel_holds_the_typed_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "forebay/py.typed" in names
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"forebay"}


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_installed_copy_runs_the_demo(origin, request, tmp_path):
    requirement = request.getfixturevalue(origin)
    venv.create(tmp_path / "venv", with_pip=True, symlinks=True)
    programs = tmp_path / "venv/bin"
    run(programs / "pip", "install", "--no-compile", requirement, cwd=tmp_path)
    assert "forebay" in run(programs / "forebay", "demo", "--seconds", "1", cwd=tmp_path).lower()
