// Launching kernels, 16-byte accesses, and sums whose order is fixed.
#pragma once

#include <cuda_runtime.h>

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "common/core.h"

// A kernel with few enough registers for this many blocks to share a multiprocessor.
#define RDFML_SHARING_KERNEL(blocks) __global__ void __launch_bounds__(kThreads, blocks)
// Left to itself, the compiler spills registers to fit more blocks.
#define RDFML_KERNEL RDFML_SHARING_KERNEL(1)

namespace rdfml {

constexpr int kWarp = 32, kThreads = 256, kWarps = kThreads / kWarp;
// Enough blocks to fill the largest card several times over. It is the same on every card, so that
// the order of a sum follows from the shape alone.
constexpr int64_t kMostBlocks = 2048;
// Loads by one thread, over which its set-up and its share of a reduction are spread.
constexpr int64_t kLeastLoads = 4;

struct Grid {
  int64_t blocks;
  int threads;

  Grid(int64_t blocks, int threads = kThreads) : blocks(blocks), threads(threads) {}

  // For a kernel whose warps share nothing. Few of them get a block each, and so spread over the
  // whole card.
  static Grid of_warps(int64_t warps) {
    return warps <= kMostBlocks ? Grid(warps, kWarp) : Grid(ceil_div(warps, kWarps));
  }
};

template <class... Parameters, class... Arguments>
void start(void (*kernel)(Parameters...), Grid grid, Context& context, Arguments... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX)
    throw std::invalid_argument("the input is too large for one CUDA launch");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.stream = static_cast<cudaStream_t>(context.stream);
  cudaLaunchKernelEx(&config, kernel, arguments...);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("a CUDA kernel did not start: ") +
                             cudaGetErrorString(error));
  }
}

// How many blocks share `loads` loads by one thread each, when `others` such groups run beside
// them.
inline int64_t parts_for(int64_t loads, int64_t others = 1) {
  return greater(1, lesser(ceil_div(loads, kThreads * kLeastLoads), kMostBlocks / others));
}

// The largest power of two, up to 16, that divides `bytes`.
RDFML_INLINE constexpr int pack_alignment(int bytes) {
  return bytes % 16 == 0 ? 16 : bytes & -bytes;
}

template <class T, int N>
struct alignas(pack_alignment(sizeof(T) * N)) Pack {
  T at[N];

  RDFML_INLINE T& operator[](int i) { return at[i]; }
  RDFML_INLINE const T& operator[](int i) const { return at[i]; }
};

template <int N, class T>
__device__ __forceinline__ Pack<Acc<T>, N> load(const T* from) {
  const Pack<T, N> raw = *reinterpret_cast<const Pack<T, N>*>(from);
  Pack<Acc<T>, N> values;
  for (int i = 0; i < N; ++i) values[i] = raw[i];
  return values;
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, const Pack<Acc<T>, N>& values) {
  Pack<T, N> raw;
  for (int i = 0; i < N; ++i) raw[i] = values[i];
  *reinterpret_cast<Pack<T, N>*>(to) = raw;
}

// Calls f(T{}, width). The width is 16 bytes' worth of T if the lengths and the pointers all divide
// by that, and otherwise one.
template <class F>
void dispatch_packed(DType dtype, std::initializer_list<int64_t> lengths,
                     std::initializer_list<const void*> pointers, F&& f) {
  dispatch(dtype, [&](auto type) {
    constexpr int kWidth = 16 / sizeof(type);
    bool fits = true;
    for (const int64_t length : lengths) fits &= length % kWidth == 0;
    for (const void* pointer : pointers) fits &= reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
    fits ? f(type, std::integral_constant<int, kWidth>{})
         : f(type, std::integral_constant<int, 1>{});
  });
}

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Every lane gets the sum over the lanes that are a multiple of `stride` from it.
template <class A>
__device__ __forceinline__ A warp_sum(A value, int stride = 1) {
  for (int gap = kWarp / 2; gap >= stride; gap /= 2)
    value += __shfl_xor_sync(0xffffffff, value, gap);
  return value;
}

// Every thread gets the sum.
static __device__ __forceinline__ double block_sum(double value) {
  __shared__ double of_warp[kWarps];
  value = warp_sum(value);
  __syncthreads();  // The sum before this one has been read.
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();  // Every warp has written.
  double total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += of_warp[warp];
  return total;
}

static __device__ __forceinline__ double block_sum(const double* values, int64_t count) {
  double total = 0;
  for (int64_t i = threadIdx.x; i < count; i += kThreads) total += values[i];
  return block_sum(total);
}

}  // namespace rdfml
