"""Fails unless the virtual GPUs' C++ is formatted, and compiles without a warning."""

import subprocess
import sys
from pathlib import Path

from rankwise.devices.virtual import build

sources = [*build.SOURCES.glob("*.h"), *build.SOURCES.glob("*.cpp")]
formatting = [Path(sys.executable).with_name("clang-format"), "--dry-run", "--Werror", *sources]
warnings = [*build.compile_command(), "-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
sys.exit(subprocess.call(formatting) or subprocess.call(warnings))
