"""An environment with this one's packages, less torch."""

import subprocess
import sysconfig
import venv
from pathlib import Path


def command_without_torch(home):
    """Make the environment in `home`, and return the `streamer` command that runs in it."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(("torch", "functorch")):
            (packages / path.name).symlink_to(path)
    python = home / "bin/python"
    absent = "import importlib.util; assert not importlib.util.find_spec('torch')"
    subprocess.run([python, "-c", absent], check=True)
    return [python, "-m", "streamer_app"]
