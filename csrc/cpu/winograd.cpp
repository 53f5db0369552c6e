// Tiles go a block at a time: into the transformed domain, through one matrix product for each
// point of it, and back. A block stays in cache throughout.
#include "common/winograd.h"

#include "cpu/winograd_tiles.h"

namespace rdfml::RDFML_ISA {
namespace {

using V = Vec<float>;
constexpr int kWidth = kLanes<float>;
constexpr int kBlock = 16;  // tiles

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

template <const auto& M, class T>
void gather_block(const T* image, const Tiling& tiling, int64_t block, const Planes& to) {
  for (int64_t t = 0; t < kBlock; ++t) {
    gather<M>(image, tiling.image.channels, tiling, block * kBlock + t, to, t);
  }
}

template <class Scheme, class T>
void convolve(const WinogradConv& a, Context& context) {
  const Tilings<Scheme> tiles(a.shape.in, a.shape.out);
  const int64_t before = a.shape.in.channels, after = a.shape.out.channels, size = before * after;
  Planes filters(before, after);
  filters.data = context.scratch<float>(tiles.kPoints * filters.stride);
  transform_filters<Scheme::kFilter>(a.weight, size, filters.data, filters.stride, size);
  parallel_for(ceil_div(tiles.out.count(), kBlock), kElementsPerThread, [&](int64_t block) {
    Planes inputs(kBlock, before), products(kBlock, after);
    place(tiles.kPoints, 0, inputs, products);
    gather_block<Scheme::kIn>(static_cast<const T*>(a.x), tiles.in, block, inputs);
    for (int p = 0; p < tiles.kPoints; ++p) {
      multiply<false>(inputs.at(p), before, 1, filters.at(p), products.at(p), kBlock, before,
                      after);
    }
    for (int64_t t = 0; t < kBlock; ++t) {
      scatter<Scheme::kOut>(products, t, a.bias, tiles.out, block * kBlock + t,
                            static_cast<T*>(a.y), after);
    }
  });
}

template <class Scheme, class T>
void weight_gradient(const WinogradWeightGrad& a, Context& context) {
  const Tilings<Scheme> tiles(a.shape.in, a.shape.out);
  const int64_t before = a.shape.in.channels, after = a.shape.out.channels, size = before * after;
  const Partition blocks(ceil_div(tiles.out.count(), kBlock), 8, 16);
  float* partial = context.scratch<float>(blocks.parts * 9 * size);
  parallel_for(blocks.parts, kElementsPerThread, [&](int64_t part) {
    Planes inputs(kBlock, before), grads(kBlock, after), sums(before, after);
    place(tiles.kPoints, 0, inputs, grads, sums);
    std::memset(sums.data, 0, tiles.kPoints * sums.stride * sizeof(float));
    for (int64_t block = blocks.begin(part); block < blocks.end(part); ++block) {
      gather_block<Scheme::kIn>(static_cast<const T*>(a.x), tiles.in, block, inputs);
      gather_block<kTransposed<Scheme::kOut>>(static_cast<const T*>(a.grad_y), tiles.out, block,
                                              grads);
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
