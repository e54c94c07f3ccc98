"""Builds the native kernels through CMake. Everything else is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
CPU, CUDA = Extension("stereosr_kernels._cpu", []), Extension("stereosr_kernels._cuda", [], optional=True)


class CMakeBuild(build_ext):
    def run(self) -> None:
        # An earlier build's CUDA module must not outlive a build that makes none.
        module = self.get_ext_filename(CUDA.name)
        for folder in (self.build_lib, ROOT) if self.inplace else (self.build_lib,):
            Path(folder, module).unlink(missing_ok=True)
        super().run()

    def build_extensions(self) -> None:
        destination = Path(self.get_ext_fullpath(CPU.name)).parent.resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": destination,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: a cached configuration points into an isolated build environment that is gone.
        subprocess.run(["cmake", "--fresh", "-GNinja", "-S", ROOT, "-B", self.build_temp, *definitions], check=True)
        build = ["cmake", "--build", self.build_temp]
        if subprocess.run(build).returncode:
            # Some pairs of nvcc and host compiler fail only on real code. That must not cost the CPU kernels.
            subprocess.run([*build, "--target", "_cpu"], check=True)
            self.warn("the CUDA kernels did not compile, so only the CPU kernels are installed")


setup(
    packages=find_packages(include=["stereosr_kernels*"]) + find_packages("models"),
    ext_modules=[CPU, CUDA],
    cmdclass={"build_ext": CMakeBuild},
)
