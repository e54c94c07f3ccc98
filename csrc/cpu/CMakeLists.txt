find_package(OpenMP REQUIRED COMPONENTS CXX)

pybind11_add_module(_cpu NO_EXTRAS module.cpp memory.cpp)
target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)

# One source, compiled once for each instruction set at that set's own vector width.
function(add_instruction_set name)
  add_library(kernels_${name} OBJECT kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE INSTRUCTION_SET=${name})
  target_compile_options(kernels_${name} PRIVATE -Wall -ffp-contract=fast -fno-math-errno -fno-tree-vectorize ${ARGN})
  target_link_libraries(kernels_${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_cpu PRIVATE kernels_${name})
endfunction()

add_instruction_set(simd128)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16 -DBF16X2_MATMULS)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_instruction_set(simd128_bf16 -march=armv8.2-a+bf16 -DBF16X2_MATMULS)
endif()
