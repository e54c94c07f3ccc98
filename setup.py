"""Builds the native kernels through CMake. Everything else is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        destination = Path(self.get_ext_fullpath(self.extensions[0].name)).parent.resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": destination,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: a cached configuration points into an isolated build environment that is gone.
        subprocess.run(["cmake", "--fresh", "-GNinja", "-S", ROOT, "-B", self.build_temp, *definitions], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    packages=find_packages(include=["stereosr_kernels*"]) + find_packages("models"),
    ext_modules=[Extension("stereosr_kernels._cpu", []), Extension("stereosr_kernels._cuda", [], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)
