pybind11_add_module(_cuda NO_EXTRAS module.cpp launches.cu)
target_include_directories(_cuda PRIVATE .)
# A private, static runtime: the module imports with no driver, and beside whichever runtime torch brings.
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES OFF)
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
# CMake before 3.25.2 does not know that nvcc has C++20, so the kernels keep to C++17.
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17)

# Every card's code comes from one PTX, so the slow front end runs once. The PTX itself serves later cards.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "sm_[0-9]+" known "${known}")
set(codes compute_80)
foreach(code sm_80 sm_86 sm_89 sm_90 sm_100 sm_120)
  if(code IN_LIST known)
    string(APPEND codes ",${code}")
  endif()
endforeach()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-arch=compute_80;-code=${codes};--threads=0>")
