"""From a fresh clone with only Python: `python run.py TASK`.

The tasks are demo, test, test-neural (which installs PyTorch), lint and docs.
Each task installs its dependencies into .venv beside this file. Further arguments are passed on.
"""

# This file avoids new syntax, so that an old interpreter reaches the version check.

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

MIN_PYTHON_VERSION = (3, 15)
ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
SCRIPT_DIRECTORY = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")

# For each task: the extras that it requires, and its commands.
TASKS = {
    "demo": ("demo", ["python -m cuvee demo"]),
    "test": ("test", ["python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile"]),
    "test-neural": ("neural,test", ["python -m pytest -m neural"]),
    "lint": ("lint,test", ["ruff check", "ruff format --check", "mypy", "lint-imports"]),
    "docs": ("docs", ["python -m tools.build_docs"]),
}


def format_version(version):
    return f"{version[0]}.{version[1]}"


def require_python_version():
    if sys.version_info < MIN_PYTHON_VERSION:
        required = format_version(MIN_PYTHON_VERSION)
        sys.exit(
            f"Cuvee requires Python {required} or later, and {sys.executable} is Python "
            f"{format_version(sys.version_info)}. Install it, and run: python{required} run.py ..."
        )


def get_environment_version():
    """Return the Python version of .venv, such as "3.15", or None if it has no interpreter."""
    program = "import sysconfig; print(sysconfig.get_python_version())"
    try:
        return (
            subprocess.check_output([SCRIPT_DIRECTORY / "python", "-c", program]).decode().strip()
        )
    except (OSError, subprocess.CalledProcessError):
        return None


def prepare_environment(extras):
    """Create .venv for this Python version, and install the project once per pyproject.toml."""
    version = format_version(sys.version_info)
    if get_environment_version() != version:
        print(f"Creating {ENVIRONMENT} for Python {version} ...", file=sys.stderr)
        venv.create(ENVIRONMENT, clear=True, symlinks=os.name != "nt", with_pip=True)
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + extras.encode()).hexdigest()
    marker_path = ENVIRONMENT / f"installed-{digest[:12]}"
    if not marker_path.exists():
        print(f"Installing into {ENVIRONMENT} ...", file=sys.stderr)
        run_command("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extras}]")
        marker_path.touch()


def run_command(program, *arguments):
    """Run a program of .venv, and exit with its status if it fails."""
    status = subprocess.call([SCRIPT_DIRECTORY / program, *arguments], cwd=ROOT)
    if status:
        sys.exit(status)


def main():
    require_python_version()
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extras, commands = TASKS[sys.argv[1]]
    prepare_environment(extras)
    for command in commands:
        run_command(*command.split(), *sys.argv[2:])


if __name__ == "__main__":
    main()
