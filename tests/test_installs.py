"""The wheel and the git URL each install into a clean environment and run the main job."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.examples import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_clean_install_runs_the_main_job_elsewhere(kind, tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    tools, source = tmp_path / "env/bin", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "env")
    if kind == "wheel":
        run(tools / "pip", "wheel", "--no-deps", source)
        (source,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(source).namelist()
        assert "pyro_gpode/py.typed" in names and all(n.startswith("pyro_gpode") for n in names)
    run(tools / "pip", "install", "--quiet", "torch==2.13.0")
    run(tools / "pip", "install", "--quiet", source)
    run(tools / "pyro-gpode", "fit", "--out", "run")
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["mse_turn_1"] <= 0.028 and metrics["mse_turn_10"] <= 0.030
