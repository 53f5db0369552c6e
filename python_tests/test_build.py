import subprocess
import sys
from pathlib import Path

import pytest


def test_cmake_finds_its_dependencies_from_python_alone(tmp_path):
    """In pip's isolated builds they are importable, and on none of CMake's search paths."""
    pytest.importorskip("cmake")
    pytest.importorskip("pybind11")
    source = Path(__file__).parents[1]
    options = [f"-DPython_EXECUTABLE={sys.executable}", "-DRDFML_CUDA=OFF"]
    command = [sys.executable, "-m", "cmake", "-S", source, "-B", tmp_path, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
