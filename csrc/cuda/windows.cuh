// What the two passes of norm_act share: the kinds of pooling, codes, and cells of pixels.
#pragma once

#include "common/norm_act.h"
#include "cuda/channel_sums.cuh"

namespace rdfml {

// A kernel holds registers for its dearest branch, so each kind of pooling has kernels of its own.
enum class Window { kNone, kMean, kMax2, kMax3 };

// A `Lean` kernel leaves out the moments of x and their gradient, so more blocks fit at once.
template <bool Lean>
constexpr int kResident = Lean ? 3 : 2;

// The codes of one pack, four to a register.
template <int N>
struct Codes {
  using Word =
      std::conditional_t<(N >= 4), uint32_t, std::conditional_t<N == 2, uint16_t, uint8_t>>;
  Pack<Word, (N + 3) / 4> words;

  __device__ __forceinline__ int operator[](int i) const {
    return words[i / 4] >> i % 4 * 8 & 0xff;
  }
  __device__ __forceinline__ void add(int i, int code) { words[i / 4] |= code << i % 4 * 8; }

  static __device__ __forceinline__ Codes read(const uint8_t* from) {
    return *reinterpret_cast<const Codes*>(from);
  }
  __device__ __forceinline__ void write(uint8_t* to) const {
    *reinterpret_cast<Codes*>(to) = *this;
  }
};

// Two by two pixels of the input, fewer at an odd edge. Cells cover every pixel once, and a window
// lies over the cell of the same row and column, so a thread that pools takes a cell at a time.
struct Cell {
  int64_t image;
  int row, column;

  static RDFML_INLINE int64_t count(const ImageShape& in) {
    return in.batch * ((in.height + 1) / 2) * ((in.width + 1) / 2);
  }
  __device__ __forceinline__ Cell(const ImageShape& in, int64_t index) {
    const uint32_t rows = (in.height + 1) / 2, columns = (in.width + 1) / 2;
    image = index / (rows * columns);
    const uint32_t within = index - image * (rows * columns);
    row = within / columns;
    column = within - row * columns;
  }
};

// The pixels of one image near a corner, which itself may lie in the padding.
struct Patch {
  int64_t corner;
  int top, left, height, width, channels;

  __device__ __forceinline__ Patch(const ImageShape& shape, int64_t image, int top, int left,
                                   int64_t channel)
      : corner(shape.pixel(image, top, left) + channel),
        top(top),
        left(left),
        height(shape.height),
        width(shape.width),
        channels(shape.channels) {}

  __device__ __forceinline__ bool has(int down, int across) const {
    return static_cast<unsigned>(top + down) < static_cast<unsigned>(height) &&
           static_cast<unsigned>(left + across) < static_cast<unsigned>(width);
  }
  __device__ __forceinline__ int64_t at(int down, int across) const {
    return corner + int64_t{down * width + across} * channels;
  }
};

// In 16 bits, the quick forms are exact to far more digits than are kept.
template <class T>
__device__ __forceinline__ Acc<T> sigmoid(Acc<T> z) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) return __fdividef(1, 1 + __expf(-z));
#endif
  return 1 / (1 + std::exp(-z));
}

// Calls f.operator()<T, N, W, Lean>(). Only the usual types, in packs, have lean kernels.
template <class F>
void dispatch_layer(const NormActLayer& a, bool lean, std::initializer_list<const void*> pointers,
                    F&& f) {
  if (a.pool.active() && a.in.height * a.in.width > INT32_MAX / 2)
    throw std::invalid_argument("the images are too large to pool on CUDA");
  dispatch_packed(a.dtype, {a.in.channels}, pointers, [&](auto type, auto width) {
    using T = decltype(type);
    constexpr int N = decltype(width)::value;
    const auto with = [&]<Window W>() {
      if constexpr (N >= 4 && W != Window::kMean) {
        if (lean) return f.template operator()<T, N, W, true>();
      }
      f.template operator()<T, N, W, false>();
    };
    if (a.average) return with.template operator()<Window::kMean>();
    if (a.pool.size == 2) return with.template operator()<Window::kMax2>();
    if (a.pool.size == 3) return with.template operator()<Window::kMax3>();
    with.template operator()<Window::kNone>();
  });
}

template <Window W>
int64_t rows_of(const ImageShape& in) {
  return W == Window::kNone ? in.pixels() : Cell::count(in);
}

}  // namespace rdfml
