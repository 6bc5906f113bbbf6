"""Builds the CO-RE objects: as a hook of the wheel build, or by hand with `python bpf/build.py`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path(__file__).with_name("memqos.bpf.c")
ARCHITECTURES = ("x86", "arm64")
FLAGS = (
    *("-O2", "-g", "-Wall", "--target=bpfel", "-mcpu=v2"),
    *("-fno-delete-null-pointer-checks", "-fdebug-compilation-dir=."),
)


def build_objects(folder: Path) -> list[Path]:
    objects = []
    for architecture in ARCHITECTURES:
        objects.append(folder / f"memqos.{architecture}.bpf.o")
        subprocess.run(
            ["clang", *FLAGS, f"-DTARGET_{architecture}", "-c", SOURCE.name, "-o", objects[-1]],
            cwd=SOURCE.parent,
            check=True,
        )
    return objects


class BpfObjects(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        self.scratch = tempfile.TemporaryDirectory()
        files = list(SOURCE.parent.glob("*.[ch]"))
        if shutil.which("clang"):
            files += build_objects(Path(self.scratch.name))
        else:
            self.app.display_warning("clang is missing: this package will load through bcc only")
        build_data["force_include"] |= {str(path): f"memqos/bpf/{path.name}" for path in files}


if __name__ == "__main__":
    build_objects(Path(sys.argv[1] if sys.argv[1:] else SOURCE.parent).resolve())
