// Library convolutions put output channels in the vector lanes, and so waste 13 lanes of 16 here.
// This one puts the 9 taps x 3 outputs there: each input pixel yields what it gives to its nine
// neighbours, and each output pixel then adds up its nine shares.
#include "common/thin_conv.h"

#include "cpu/vec.h"

namespace rdfml::RDFML_ISA {
namespace {

constexpr int kShares = 32;  // 9 * kThinChannels, rounded up to whole vectors.

// How a pixel's channels meet the weights: one at a time, or two bfloat16 in one instruction.
template <class T, bool Paired>
struct Product {
  using Weight = Acc<T>;
  static constexpr int kGroup = 1;
  RDFML_INLINE static Vec<T> add(Vec<T> total, const Acc<T>* x, const Weight* w) {
    return total + *x * load(w, kLanes<T>);
  }
};

#ifdef __AVX512BF16__
template <>
struct Product<BFloat16, true> {
  using Weight = BFloat16;
  static constexpr int kGroup = 2;
  RDFML_INLINE static Vec<float> add(Vec<float> total, const BFloat16* x, const Weight* w) {
    int32_t pair;
    std::memcpy(&pair, x, sizeof(pair));
    return _mm512_dpbf16_ps(total, (__m512bh)_mm512_set1_epi32(pair),
                            (__m512bh)_mm512_loadu_si512(w));
  }
};
#endif

template <class T, class P>
void row_shares(const typename P::Weight* x, const typename P::Weight* weights, int64_t width,
                int64_t channels, Acc<T>* shares) {
  constexpr int kVectors = 2, kPixels = kRegisters / 4;  // Half the registers hold sums.
  for (int64_t first = 0; first < width; first += kPixels) {
    const typename P::Weight* pixel[kPixels];
    for (int p = 0; p < kPixels; ++p) pixel[p] = x + lesser(first + p, width - 1) * channels;
    for (int lane = 0; lane < kShares; lane += kVectors * kLanes<T>) {
      Vec<T> totals[kPixels][kVectors] = {};
      for (int64_t c = 0; c < channels; c += P::kGroup) {
        for (int p = 0; p < kPixels; ++p) {
          for (int v = 0; v < kVectors; ++v) {
            const auto* w = weights + c * kShares + (lane + v * kLanes<T>)*P::kGroup;
            totals[p][v] = P::add(totals[p][v], pixel[p] + c, w);
          }
        }
      }
#pragma GCC unroll 8
      for (int p = 0; p < kPixels; ++p) {
        for (int v = 0; v < kVectors; ++v) {
          Acc<T>* out = shares + lesser(first + p, width - 1) * kShares + lane + v * kLanes<T>;
          store(out, totals[p][v], kLanes<T>);
        }
      }
    }
  }
}

template <class T, bool Paired>
void convolve(const ThinConv& a, Context& context) {
  using A = Acc<T>;
  using P = Product<T, Paired>;
  using W = typename P::Weight;
  using Pixel = Simd<A, 4>;
  const int64_t height = a.shape.height, width = a.shape.width, channels = a.shape.channels;
  const int64_t outputs = a.out_channels;

  W* weights = context.scratch<W>(channels * kShares);  // (channels / group, share, group)
  for (int64_t c = 0; c < channels; ++c) {
    for (int share = 0; share < kShares; ++share) {
      const int tap = share / kThinChannels, o = share % kThinChannels;
      const T value = tap < 9 && o < outputs
                          ? static_cast<const T*>(a.weight)[(o * channels + c) * 9 + tap]
                          : T{};
      weights[(c / P::kGroup * kShares + share) * P::kGroup + c % P::kGroup] =
          static_cast<W>(value);
    }
  }

  // Each part has three rows of shares with a zero pixel at both ends, an input and an output row.
  const Partition images(a.shape.batch, 1, 16);
  const int64_t pitch = (width + 2) * kShares;
  const int64_t room = ceil_div(3 * pitch + width * channels + width * outputs + 4, 16) * 16;
  A* buffers = context.scratch<A>(images.parts * room);
  parallel_for(images.parts, images.step * height * width * channels, [=](int64_t part) {
    A *ring = buffers + part * room, *input = ring + 3 * pitch, *output = input + width * channels;
    const auto shares_of = [&](int64_t row) { return ring + (row + 3) % 3 * pitch; };
    std::memset(ring, 0, 3 * pitch * sizeof(A));
    for (int64_t n = images.begin(part); n < images.end(part); ++n) {
      for (int64_t row = -1; row <= height; ++row) {
        if (row < 0 || row == height) {
          std::memset(shares_of(row), 0, pitch * sizeof(A));
        } else if (const T* x = static_cast<const T*>(a.x) + a.shape.pixel(n, row, 0);
                   std::is_same_v<W, T>) {
          row_shares<T, P>(reinterpret_cast<const W*>(x), weights, width, channels,
                           shares_of(row) + kShares);
        } else {
          for_each_vector<T>(width * channels, [&](int64_t i, int64_t lanes) RDFML_INLINE_LAMBDA {
            store(input + i, load(x + i, lanes), lanes);
          });
          row_shares<T, P>(reinterpret_cast<const W*>(input), weights, width, channels,
                           shares_of(row) + kShares);
        }
        if (row < 1) continue;
        const A* rows[3] = {shares_of(row - 2), shares_of(row - 1), shares_of(row)};
        for (int64_t column = 0; column < width; ++column) {
          Pixel total{};
          for (int tap = 0; tap < 9; ++tap) {
            Pixel share;
            std::memcpy(&share, rows[tap / 3] + (column + tap % 3) * kShares + tap * kThinChannels,
                        sizeof(share));
            total += share;
          }
          std::memcpy(output + column * outputs, &total,
                      sizeof(total));  // The next overwrites the excess.
        }
        T* y = static_cast<T*>(a.y) + (n * height + row - 1) * width * outputs;
        for_each_vector<T>(width * outputs, [&](int64_t i, int64_t lanes) RDFML_INLINE_LAMBDA {
          store(y + i, load(output + i, lanes), lanes);
        });
      }
    }
  });
}

}  // namespace

template <>
void run(const ThinConv& a, Context& context) {
#ifdef __AVX512BF16__
  if (a.dtype == DType::BFloat16 && a.shape.channels % 2 == 0) {
    return convolve<BFloat16, true>(a, context);
  }
#endif
  dispatch(a.dtype, [&](auto type) { convolve<decltype(type), false>(a, context); });
}

}  // namespace rdfml::RDFML_ISA
