# The CPU module for aarch64, and a Python to load it, from Debian's cross compiler and arm64 libraries.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(stereosr_aarch64 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
find_package(Python REQUIRED COMPONENTS Development)
include_directories(../../csrc ${PYBIND11_HEADERS})

function(pybind11_add_module name no_extras)
  Python_add_library(${name} MODULE ${ARGN})
endfunction()
add_subdirectory(../../csrc/cpu cpu)

file(CONFIGURE OUTPUT main.cpp CONTENT "#include <Python.h>\nint main(int n, char** v) { return Py_BytesMain(n, v); }")
add_executable(python ${CMAKE_BINARY_DIR}/main.cpp)
target_link_libraries(python Python::Python)
