// The CUDA headers and the launch itself. emulation/platform.cuh stands in for this file on a CPU.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace stereosr::cuda {

template <auto Kernel, class... Arguments>
void start_grid(unsigned blocks, unsigned threads, void* stream, const Arguments&... arguments) {
  Kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("a CUDA kernel could not start: ") + cudaGetErrorString(error));
  }
}

}  // namespace stereosr::cuda
