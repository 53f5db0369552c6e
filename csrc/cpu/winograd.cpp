// Tiles go a block at a time: into the transformed domain, through one matrix product for each
// point of it, and back. A block stays in cache throughout.
#include "common/winograd.h"

#include "cpu/winograd_schemes.h"

namespace rdfml::RDFML_ISA {
namespace {

using V = Vec<float>;
constexpr int kWidth = kLanes<float>;
constexpr int kBlock = 16;  // tiles

// One (rows, columns) matrix for each point. The padding keeps them out of each other's cache sets.
struct Planes {
  int64_t columns, stride;
  float* data = nullptr;

  Planes(int64_t rows, int64_t columns) : columns(columns), stride(rows * columns + 16) {}
  RDFML_INLINE float* at(int point, int64_t row = 0) const {
    return data + point * stride + row * columns;
  }
};

// Lays the planes out in this thread's workspace.
template <class... P>
void place(int points, P&... planes) {
  float* next = thread_workspace(points * (planes.stride + ...));
  ((planes.data = next, next += points * planes.stride), ...);
}

// c (+)= a b, where a[i][k] lies at a + i * a_row + k * a_inner, and b and c are dense.
template <bool Add>
void multiply(const float* a, int64_t a_row, int64_t a_inner, const float* b, float* c,
              int64_t rows, int64_t inner, int64_t columns) {
  constexpr int kRows = kRegisters / 4;  // By two vectors: half the registers hold sums.
  for (int64_t row = 0; row < rows; row += kRows) {
    for (int64_t column = 0; column < columns; column += 2 * kWidth) {
      const auto result = [&](int i) RDFML_INLINE_LAMBDA {
        return c + (row + i / 2) * columns + column + i % 2 * kWidth;
      };
      V sums[2 * kRows];
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kRows; ++i) sums[i] = Add ? load(result(i), kWidth) : V{};
      for (int64_t k = 0; k < inner; ++k) {
        const float* from = b + k * columns + column;
        const V right[2] = {load(from, kWidth), load(from + kWidth, kWidth)};
        __builtin_prefetch(from + inner * columns, 0, 2);  // The next point's.
#pragma GCC unroll 16
        for (int i = 0; i < 2 * kRows; ++i) {
          sums[i] += a[(row + i / 2) * a_row + k * a_inner] * right[i % 2];
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kRows; ++i) store(result(i), sums[i], kWidth);
    }
  }
}

// The same tiles, as they lie in the input or in the output.
struct Tiling {
  ImageShape image;
  int64_t down, across, step, margin;

  int64_t count() const { return image.batch * down * across; }

  // Calls body(channel, offset) for each vector of channels. offset(i, j) is that of the tile's
  // pixel, and is negative outside the image and for tiles past the last.
  template <class F>
  RDFML_INLINE void each_vector(int64_t tile, const F& body) const {
    const uint64_t n = tile / (down * across), height = tile < count() ? image.height : 0;
    const uint64_t top = tile / across % down * step - margin, left = tile % across * step - margin;
    const auto offset = [&](int i, int j) RDFML_INLINE_LAMBDA {
      const bool inside = top + i < height && left + j < static_cast<uint64_t>(image.width);
      return inside ? image.pixel(n, top + i, left + j) : -1;
    };
    for (int64_t c = 0; c < image.channels; c += kWidth) body(c, offset);
  }
};

template <class Scheme>
struct Tilings {
  static constexpr int kSide = Scheme::kIn.kRows, kPoints = kSide * kSide;
  static constexpr int kStep = Scheme::kOut.kRows;
  Tiling out, in;

  explicit Tilings(const WinogradShape& s)
      : out{s.out, ceil_div(s.out.height, kStep), ceil_div(s.out.width, kStep), kStep, 0},
        in{s.in, out.down, out.across, Scheme::kInputStep, 1} {}
  int64_t blocks() const { return ceil_div(out.count(), kBlock); }
};

template <const auto& M, class T>
void gather(const T* image, const Tiling& tiling, int64_t block, const Planes& to) {
  for (int64_t t = 0; t < kBlock; ++t) {
    tiling.each_vector(block * kBlock + t, [&](int64_t c, const auto& offset) RDFML_INLINE_LAMBDA {
      const auto get = [&](int i, int j) RDFML_INLINE_LAMBDA {
        return offset(i, j) < 0 ? V{} : load(image + offset(i, j) + c, kWidth);
      };
      transform<M>(get, [&](int i, int j, V v) RDFML_INLINE_LAMBDA {
        store(to.at(i * M.kRows + j, t) + c, v, kWidth);
      });
    });
  }
}

template <const auto& M, class T>
void scatter(const Planes& from, const float* bias, const Tiling& tiling, int64_t block, T* image) {
  for (int64_t t = 0; t < kBlock; ++t) {
    tiling.each_vector(block * kBlock + t, [&](int64_t c, const auto& offset) RDFML_INLINE_LAMBDA {
      const V shift = bias ? load(bias + c, kWidth) : V{};
      const auto get = [&](int i, int j) RDFML_INLINE_LAMBDA {
        return load(from.at(i * M.kColumns + j, t) + c, kWidth);
      };
      transform<M>(get, [&](int i, int j, V v) RDFML_INLINE_LAMBDA {
        if (offset(i, j) >= 0) store(image + offset(i, j) + c, v + shift, kWidth);
      });
    });
  }
}

// Filters into the transformed domain, or their gradients out of it.
template <const auto& M>
void transform_filters(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                       int64_t count) {
  for (int64_t f = 0; f < count; f += kWidth) {
    const auto get = [&](int i, int j) RDFML_INLINE_LAMBDA {
      return load(from + (i * M.kColumns + j) * from_stride + f, kWidth);
    };
    transform<M>(get, [&](int i, int j, V v) RDFML_INLINE_LAMBDA {
      store(to + (i * M.kRows + j) * to_stride + f, v, kWidth);
    });
  }
}

template <class Scheme, class T>
void convolve(const WinogradConv& a, Context& context) {
  const Tilings<Scheme> tiles(a.shape);
  const int64_t before = a.shape.in.channels, after = a.shape.out.channels, size = before * after;
  Planes filters(before, after);
  filters.data = context.scratch<float>(tiles.kPoints * filters.stride);
  transform_filters<Scheme::kFilter>(a.weight, size, filters.data, filters.stride, size);
  parallel_for(tiles.blocks(), kElementsPerThread, [&](int64_t block) {
    Planes inputs(kBlock, before), products(kBlock, after);
    place(tiles.kPoints, inputs, products);
    gather<Scheme::kIn>(static_cast<const T*>(a.x), tiles.in, block, inputs);
    for (int p = 0; p < tiles.kPoints; ++p) {
      multiply<false>(inputs.at(p), before, 1, filters.at(p), products.at(p), kBlock, before,
                      after);
    }
    scatter<Scheme::kOut>(products, a.bias, tiles.out, block, static_cast<T*>(a.y));
  });
}

template <class Scheme, class T>
void weight_gradient(const WinogradWeightGrad& a, Context& context) {
  const Tilings<Scheme> tiles(a.shape);
  const int64_t before = a.shape.in.channels, after = a.shape.out.channels, size = before * after;
  const Partition blocks(tiles.blocks(), 8, 16);
  float* partial = context.scratch<float>(blocks.parts * 9 * size);
  parallel_for(blocks.parts, kElementsPerThread, [&](int64_t part) {
    Planes inputs(kBlock, before), grads(kBlock, after), sums(before, after);
    place(tiles.kPoints, inputs, grads, sums);
    std::memset(sums.data, 0, tiles.kPoints * sums.stride * sizeof(float));
    for (int64_t block = blocks.begin(part); block < blocks.end(part); ++block) {
      gather<Scheme::kIn>(static_cast<const T*>(a.x), tiles.in, block, inputs);
      gather<kTransposed<Scheme::kOut>>(static_cast<const T*>(a.grad_y), tiles.out, block, grads);
      for (int p = 0; p < tiles.kPoints; ++p) {
        multiply<true>(inputs.at(p), 1, before, grads.at(p), sums.at(p), before, kBlock, after);
      }
    }
    float* own = partial + part * 9 * size;
    transform_filters<kTransposed<Scheme::kFilter>>(sums.data, sums.stride, own, size, size);
  });
  parallel_for(9 * size / kWidth, blocks.parts * kWidth, [&](int64_t i) {
    V total{};
    for (int64_t part = 0; part < blocks.parts; ++part) {
      total += load(partial + part * 9 * size + i * kWidth, kWidth);
    }
    store(a.grad_weight + i * kWidth, total, kWidth);
  });
}

template <class F>
void dispatch(const WinogradShape& shape, const F& f) {
  const auto with_type = [&](auto scheme) {
    shape.dtype == DType::Float ? f(scheme, float{}) : f(scheme, BFloat16{});
  };
  if (shape.resample == Resample::None) return with_type(Plain{});
  shape.resample == Resample::Up ? with_type(Upsampled{}) : with_type(Downsampled{});
}

}  // namespace

template <>
void run(const WinogradConv& a, Context& context) {
  dispatch(a.shape, [&](auto s, auto t) { convolve<decltype(s), decltype(t)>(a, context); });
}

template <>
void run(const WinogradWeightGrad& a, Context& context) {
  dispatch(a.shape, [&](auto s, auto t) { weight_gradient<decltype(s), decltype(t)>(a, context); });
}

}  // namespace rdfml::RDFML_ISA
