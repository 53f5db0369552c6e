// Just enough of CUDA to run the kernels' own source on the host. See scheduler.cpp.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one after another.

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
extern dim3 threadIdx, blockIdx, blockDim;

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace shim {
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
uint64_t exchange(uint64_t bits, int lane_mask);
}  // namespace shim

void __syncthreads();

inline void __threadfence() {}
inline float __uint_as_float(unsigned bits) {
  return std::bit_cast<float>(bits);
}
inline void __stwb(uint4* to, uint4 value) {
  *to = value;
}
inline unsigned atomicAdd(unsigned* counter, unsigned amount) {
  return (*counter += amount) - amount;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = shim::exchange(bits, lane_mask);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class... Parameters, class... Arguments>
void cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                        Arguments... arguments) {
  shim::run_grid(config->gridDim.x, config->blockDim.x, [&] { kernel(arguments...); });
}

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  std::memset(to, value, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaGetLastError() {
  return cudaSuccess;
}
inline const char* cudaGetErrorString(cudaError_t) {
  return "no error";
}
