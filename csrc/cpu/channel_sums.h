// The per-channel bookkeeping that the BN statistics and the fused BatchNorm share.
#pragma once

#include "common/bn_stats.h"
#include "cpu/vec.h"

namespace rdfml::RDFML_ISA {

// Terms summed in a float lane before they move to a double: rounding stays near one ulp.
constexpr int64_t kRun = 64;

// Two sums a channel for each part of the input.
struct ChannelSums {
  double* data;
  int64_t parts, channels;

  ChannelSums(Context& context, int64_t parts, int64_t channels)
      : data(context.scratch<double>(parts * 2 * channels)), parts(parts), channels(channels) {}

  double* of(int64_t part) const { return data + part * 2 * channels; }

  double* cleared(int64_t part) const {
    return static_cast<double*>(std::memset(of(part), 0, 2 * channels * sizeof(double)));
  }

  void total(double* out) const {
    std::memset(out, 0, 2 * channels * sizeof(double));
    for (int64_t part = 0; part < parts; ++part) {
      for (int64_t i = 0; i < 2 * channels; ++i) out[i] += of(part)[i];
    }
  }

  template <class A>
  void finish(const A* pivots, int64_t count, double* stats) const {
    total(stats);
    double *mean = stats, *var = stats + channels;
    for (int64_t c = 0; c < channels; ++c) {
      finish_moments(pivots[c], mean[c], var[c], count, mean[c], var[c]);
    }
  }
};

template <class T>
const Acc<T>* channel_pivots(const T* x, const ChannelShape& shape, Context& context) {
  Acc<T>* pivots = context.scratch<Acc<T>>(shape.channels);
  for (int64_t c = 0; c < shape.channels; ++c) pivots[c] = channel_pivot(x, shape, c);
  return pivots;
}

// Adds the deviations of a (rows, columns) matrix from the pivots, and their squares, to sums.
template <class T>
void add_rows(const T* x, int64_t rows, int64_t columns, const Acc<T>* pivots, double* sums) {
  // A tile of about 4,096 values stays in L1 while its columns are walked.
  const int64_t tile = greater(16, lesser(kRun, 4096 / columns));
  for (int64_t first = 0; first < rows; first += tile) {
    const int64_t last = lesser(rows, first + tile);
    for_each_vector<T>(columns, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
      const Vec<T> pivot = load(pivots + c, n);
      Vec<T> total{}, squares{};
      for (int64_t row = first; row < last; ++row) {
        // Hardware prefetchers do not follow a walk down columns.
        __builtin_prefetch(x + (row + tile) * columns + c, 0, 2);
        const Vec<T> d = load(x + row * columns + c, n) - pivot;
        total += d;
        squares += d * d;
      }
      add_to(sums + c, total, n);
      add_to(sums + columns + c, squares, n);
    });
  }
}

// The MomentLine of every channel, one array a field.
template <class A>
struct MomentLines {
  A *centre = nullptr, *offset = nullptr, *slope = nullptr;

  MomentLines() = default;
  MomentLines(const double* stats, const double* grad_stats, double factor,
              const ChannelShape& shape, Context& context)
      : centre(context.scratch<A>(3 * shape.channels)),
        offset(centre + shape.channels),
        slope(offset + shape.channels) {
    for (int64_t c = 0; c < shape.channels; ++c) {
      const MomentLine<A> line = moment_line<A>(stats, grad_stats, factor, shape, c);
      centre[c] = line.centre;
      offset[c] = line.offset;
      slope[c] = line.slope;
    }
  }

  RDFML_INLINE MomentLine<Vec<A>> at(int64_t c, int64_t n) const {
    return {load(centre + c, n), load(offset + c, n), load(slope + c, n)};
  }
};

}  // namespace rdfml::RDFML_ISA
