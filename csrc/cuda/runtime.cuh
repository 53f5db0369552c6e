// Launching kernels, 16-byte accesses, and sums whose order is fixed.
#pragma once

#include <cuda_runtime.h>
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include <cstring>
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
// Whole waves on an H100's 132 multiprocessors, whether each holds two, three, four or six blocks.
// It is the same on every card, so that the order of a sum follows from the shape alone.
constexpr int64_t kMostBlocks = 132 * 12;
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

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("a CUDA kernel did not start: ") +
                           cudaGetErrorString(error));
}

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
  check(cudaGetLastError());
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

// N values as they lie in memory. Kernels fetch several of these before they widen any, so that the
// loads are in flight together. Those of 16 bits stay two to a word, and so two to a register.
template <class T, int N>
struct Raw {
  static constexpr bool kPaired = sizeof(T) == 2 && N % 2 == 0;
  Pack<std::conditional_t<kPaired, uint32_t, T>, kPaired ? N / 2 : N> words;

  __device__ __forceinline__ Acc<T> operator[](int i) const {
    if constexpr (!kPaired) {
      return words[i];
    } else if constexpr (std::is_same_v<T, Half>) {
      return Half(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16), Half::from_bits());
    } else {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000);
    }
  }
};

template <int N, class T>
__device__ __forceinline__ Raw<T, N> fetch(const T* from) {
  return *reinterpret_cast<const Raw<T, N>*>(from);
}

template <int N, class T>
__device__ __forceinline__ Pack<Acc<T>, N> widen(const Raw<T, N>& raw) {
  Pack<Acc<T>, N> values;
  for (int i = 0; i < N; ++i) values[i] = raw[i];
  return values;
}

template <int N, class T>
__device__ __forceinline__ Pack<Acc<T>, N> load(const T* from) {
  return widen(fetch<N>(from));
}

template <class T>
__device__ __forceinline__ uint32_t paired(float low, float high) {
#ifdef __CUDA_ARCH__  // One instruction converts both.
  const auto pair = [&] {
    if constexpr (std::is_same_v<T, Half>) {
      return __floats2half2_rn(low, high);
    } else {
      return __floats2bfloat162_rn(low, high);
    }
  }();
#else
  const T pair[] = {low, high};
#endif
  uint32_t word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

template <class T, int N>
__device__ __forceinline__ Raw<T, N> narrow(const Pack<Acc<T>, N>& values) {
  Raw<T, N> raw;
  if constexpr (Raw<T, N>::kPaired) {
    for (int i = 0; i < N; i += 2) raw.words[i / 2] = paired<T>(values[i], values[i + 1]);
  } else {
    for (int i = 0; i < N; ++i) raw.words[i] = values[i];
  }
  return raw;
}

// nvcc splits an assignment of a whole pack into stores of four bytes, but not this intrinsic.
template <int N, class T>
__device__ __forceinline__ void store(T* to, const Pack<Acc<T>, N>& values) {
  const Raw<T, N> raw = narrow<T>(values);
  if constexpr (sizeof(raw) % 16 == 0) {
    uint4 words[sizeof(raw) / 16];
    memcpy(words, &raw, sizeof(raw));
    for (unsigned i = 0; i < sizeof(raw) / 16; ++i)
      __stwb(reinterpret_cast<uint4*>(to) + i, words[i]);
  } else {
    *reinterpret_cast<Raw<T, N>*>(to) = raw;
  }
}

// Calls use(item, get(item)) for first, first + step and so on below `end`, with `Ahead` calls of
// `get` before their uses. Memory is kept busy only by several loads from each thread.
template <int Ahead, class Get, class Use>
__device__ __forceinline__ void each_ahead(int64_t first, int64_t step, int64_t end, const Get& get,
                                           const Use& use) {
#pragma unroll 1
  for (; first < end; first += Ahead * step) {
    decltype(get(first)) got[Ahead];
#pragma unroll
    for (int i = 0; i < Ahead; ++i)
      if (first + i * step < end) got[i] = get(first + i * step);
#pragma unroll
    for (int i = 0; i < Ahead; ++i)
      if (first + i * step < end) use(first + i * step, got[i]);
  }
}

// The loads that a thread keeps in flight. Unpacked data is rare, and gets the shortest code.
template <int N>
constexpr int kAhead = N == 1 ? 1 : 4;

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

// Every lane gets the sum.
template <class A>
__device__ __forceinline__ A warp_sum(A value) {
  for (int gap = kWarp / 2; gap >= 1; gap /= 2) value += __shfl_xor_sync(0xffffffff, value, gap);
  return value;
}

// Every thread gets all threads' values, joined in a fixed order.
template <class A, class F>
__device__ __forceinline__ A block_reduce(A value, const F& join) {
  __shared__ A of_warp[kWarps];
  for (int gap = kWarp / 2; gap >= 1; gap /= 2)
    value = join(value, __shfl_xor_sync(0xffffffff, value, gap));
  __syncthreads();  // The result before this one has been read.
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();  // Every warp has written.
  A total = of_warp[0];
  for (int warp = 1; warp < kWarps; ++warp) total = join(total, of_warp[warp]);
  return total;
}

template <class A>
__device__ __forceinline__ A block_sum(A value) {
  return block_reduce(value, [](A first, A second) { return first + second; });
}

static __device__ __forceinline__ double block_sum(const double* values, int64_t count) {
  double total = 0;
  for (int64_t i = threadIdx.x; i < count; i += kThreads) total += values[i];
  return block_sum(total);
}

}  // namespace rdfml
