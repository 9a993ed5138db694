"""Build the package, install it outside the checkout, and run it there. Its dependencies are borrowed from here."""

import email
import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

import memfit

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
JUNK = "notes.log", "out/model.safetensors", "src/memfit/__pycache__/x.pyc", "tests/.hypothesis/x", ".venv/x"
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
# It runs in the command and in each of its workers.
WITNESS = """\
import atexit, os, sys
def testify():
    with open(os.environ["WITNESS"], "a") as file:
        print("torch" in sys.modules, sys.modules["memfit"].__file__, file=file)
sys.addaudithook(lambda event, args: event == "import" and args[0] == "memfit.simulator.device" and testify())
atexit.register(testify)
"""


def call(*words, cwd, **variables):
    result = subprocess.run(list(map(str, words)), cwd=cwd, env=CLEAN | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources():
    """What git would commit now, so that the tests see uncommitted work."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    names = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, sources):
    folder = tmp_path_factory.mktemp("checkout")
    for name in sources:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        call(*git, *words, cwd=folder)
    for name in JUNK:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory, checkout):
    """`build` makes the sdist, and the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=checkout)
    [sdist], [wheel] = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


def test_the_sdist_has_the_sources_and_no_junk(built, sources):
    with tarfile.open(built[0]) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names - {"PKG-INFO"} <= sources and not names.intersection(JUNK)
    assert {"LICENSE", "README.md", *(name for name in sources if name.startswith(("src/", "tests/")))} <= names


def test_the_wheel_has_every_file_of_the_package_and_no_other(built, sources):
    info = f"memfit-{memfit.__version__}.dist-info/"
    with zipfile.ZipFile(built[1]) as archive:
        names, fields = set(archive.namelist()), email.message_from_bytes(archive.read(f"{info}METADATA"))
    packaged = {name for name in names if not name.startswith(info)}
    assert packaged == {name.removeprefix("src/") for name in sources if name.startswith("src/")}
    assert {"memfit/py.typed", "memfit/models/presets.toml", "memfit/core/devices.toml"} <= packaged
    assert f"{info}licenses/LICENSE" in names and built[1].name.endswith("-py3-none-any.whl")
    assert (fields["Version"], fields["License-Expression"]) == (memfit.__version__, "MIT")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(request, tmp_path, checkout, origin):
    venv.create(home := tmp_path / "venv")
    [packages] = home.glob("lib/python*/site-packages")
    # A folder that a .pth file names has its own .pth files left unread, so an editable memfit stays out of reach.
    borrowed = [path for path in sys.path if Path(path).is_absolute() and any(Path(path).glob("*.dist-info"))]
    (packages / "borrowed.pth").write_text("\n".join(borrowed) + "\n")
    python = home / "bin/python"
    assert call(python, "-c", "import importlib.util as u; print(u.find_spec('memfit'))", cwd=tmp_path) == "None\n"

    source = request.getfixturevalue("built")[1] if origin == "wheel" else f"git+{checkout.as_uri()}"
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--ignore-installed"
    call(python, "-m", "pip", "install", *flags, source, cwd=tmp_path)

    (packages / "witness.py").write_text(WITNESS)
    (packages / "witness.pth").write_text("import witness\n")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    words = "estimate", "gpt2", "--device", "t4", "--batch", "1,256", "--seq", "512", "--json"
    report = call(home / "bin/memfit", *words, cwd=elsewhere, WITNESS=str(tmp_path / "seen"))
    small, large = json.loads(report)["results"]
    assert (small["verdict"], large["verdict"]) == ("fits", "does-not-fit")
    assert small["peak_allocated_bytes"] > 16 * 124_000_000  # Weights, gradients and AdamW's two moments.
    installed = packages / "memfit/__init__.py"
    assert set((tmp_path / "seen").read_text().splitlines()) == {f"False {installed}", f"True {installed}"}
