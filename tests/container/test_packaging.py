"""`make test-slow`: the package installs and trains away from this checkout."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from support.data import ROOT, read_json
from support.running import run_cold

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_package_trains(tmp_path, data, out, bert, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], check=True)
    requirement = next((tmp_path / "dist").glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    environment = tmp_path / "environment"
    venv.create(environment, with_pip=True)
    # Borrow the libraries rather than download torch again. A borrowed folder's editable install stays inactive.
    site = next(environment.glob("lib/python*/site-packages"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [environment / "bin/pip", "install", "-q", "--ignore-installed", "--no-deps", requirement], check=True
    )

    where = run_cold("-c", "import bertsmith; print(bertsmith.__file__)", command=[environment / "bin/python"])
    assert where.stdout.startswith(str(site))
    command = [environment / "bin/bertsmith"]
    run_cold("train", data, command=command, cwd=tmp_path, out=out, model_name=bert, epochs=1, processes=2).ok()
    assert read_json(out / "results/metrics.json")["steps"] == 1
