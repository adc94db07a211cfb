import shutil
import zipfile

from tests.helpers import ROOT, python

PACKAGES = ("kvgate", "kernels", "properties", "reference")


def test_kernels_is_not_a_package_at_the_root():
    """It would shadow the `kernels` that transformers imports."""
    assert not (ROOT / "kernels/__init__.py").exists()


def test_the_wheel_holds_every_module_under_kvgate_alone(tmp_path):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    run = python("-m", "build", "--wheel", "--no-isolation", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    (wheel,) = tmp_path.glob("dist/*.whl")
    sources = {
        path.relative_to(ROOT).as_posix()
        for name in PACKAGES
        for path in (ROOT / name).rglob("*.py")
    }
    wanted = {name if name.startswith("kvgate/") else f"kvgate/{name}" for name in sources}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")} == wanted
