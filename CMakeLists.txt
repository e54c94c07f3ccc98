cmake_minimum_required(VERSION 3.24)
project(stereosr LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include_directories(csrc)

add_subdirectory(csrc/cpu)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER AND EXISTS ${PROJECT_SOURCE_DIR}/csrc/cuda/CMakeLists.txt)
  enable_language(CUDA)
  add_subdirectory(csrc/cuda)
endif()
