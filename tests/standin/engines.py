"""Running an engine's environment on the stand-in, with the CUDA torch of `make test-cuda`."""

import os
import subprocess
import sys
from pathlib import Path

from tests.conftest import missing

ROOT = Path(__file__).parents[2]


def run_with_cuda_torch(module, *arguments, scratch):
    """Gives the module's output. The stand-in's remarks go to `scratch / "remarks"`."""
    venv = ROOT / os.environ.get("CUDA_VENV", ".venv-cuda")
    packages = next(venv.glob("lib/*/site-packages"), None)
    if not (packages and (ROOT / "build/standin/libcuda.so.1").exists()):
        missing("the stand-in driver, which `make test-cuda` builds,")
    # Only torch is taken from there, since the engines pin their other packages.
    (ahead := scratch / "ahead").mkdir()
    for pattern in ("torch", "torch-*", "torchgen", "functorch", "nvidia*", "cuda*"):
        for it in packages.glob(pattern):
            (ahead / it.name).symlink_to(it)
    path = os.pathsep.join(filter(None, [str(ahead), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "STANDIN_LOG": str(scratch / "remarks")}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = ["tests/standin/run", sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr.partition("nanobind: leaked")[0][-6000:]
    return done.stdout
