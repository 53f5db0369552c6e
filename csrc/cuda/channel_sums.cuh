// Two sums a channel. Each block writes its own partial sums, and a second kernel adds them in
// order.
#pragma once

#include "common/bn_stats.h"
#include "cuda/runtime.cuh"

namespace rdfml {

// (2, channels, parts)
struct Partials {
  double* data;
  int64_t channels, parts;

  Partials(Context& context, int64_t channels, int64_t parts)
      : data(context.scratch<double>(2 * channels * parts)), channels(channels), parts(parts) {}
  __device__ double* of(int sum, int64_t channel) const {
    return data + (sum * channels + channel) * parts;
  }
  __device__ double total(int sum, int64_t channel) const {
    return block_sum(of(sum, channel), parts);
  }
};

// Shares out channels-last rows. A thread keeps the same N channels in all its rows, and
// neighbouring threads have neighbouring channels.
template <int N>
struct Columns {
  int64_t channels, tiles, parts;
  int64_t step;    // from one of a thread's rows to its next
  int across = 1;  // threads along a row

  Columns(int64_t rows, int64_t channels, int loads_in_a_row = 1) : channels(channels) {
    while (across < kWarp && across * N < channels) across *= 2;
    tiles = ceil_div(channels, across * N);
    parts = parts_for(rows * across * loads_in_a_row, tiles);
    step = parts * kThreads / across;
  }
  int64_t blocks() const { return tiles * parts; }

  __device__ int64_t part() const { return blockIdx.x / tiles; }
  __device__ int64_t channel() const {
    return (blockIdx.x % tiles * across + threadIdx.x % across) * N;
  }
  __device__ bool active() const { return channel() < channels; }
  __device__ int64_t first_row() const { return (part() * kThreads + threadIdx.x) / across; }

  // Calls use(offset, get(offset)) for this thread's pack in each of its rows.
  template <int Ahead, class Get, class Use>
  __device__ __forceinline__ void each(int64_t rows, const Get& get, const Use& use) const {
    each_ahead<Ahead>(first_row() * channels + channel(), step * channels, rows * channels, get,
                      use);
  }

  // What f gives for each of this thread's channels. The block calls f once a channel, and shares
  // the results, so every thread must come here.
  template <class F>
  __device__ __forceinline__ auto by_channel(const F& f) const {
    using Result = decltype(f(int64_t{}));
    __shared__ Result staged[N][kWarp];
    const int own = threadIdx.x;
    const int64_t first = blockIdx.x % tiles * across * N;
    if (own < across * N && first + own < channels) staged[own % N][own / N] = f(first + own);
    __syncthreads();
    Pack<Result, N> results{};
    if (!active()) return results;
    for (int i = 0; i < N; ++i) results[i] = staged[i][own % across];
    return results;
  }
};

namespace {

// Adds up the threads that have the same channels. Every thread must call it.
template <class A, int N>
__device__ __forceinline__ void write_partials(const Columns<N>& columns, const Pack<A, N>& first,
                                               const Pack<A, N>& second, const Partials& partials) {
  __shared__ A staged[2 * N][kThreads + 1];  // The padding spreads a column over the banks.
  for (int i = 0; i < N; ++i) {
    staged[i][threadIdx.x] = first[i];
    staged[N + i][threadIdx.x] = second[i];
  }
  __syncthreads();
  for (int value = threadIdx.x / columns.across; value < 2 * N;
       value += kThreads / columns.across) {
    double total = 0;
    for (int t = threadIdx.x % columns.across; t < kThreads; t += columns.across)
      total += staged[value][t];
    const int64_t column = columns.channel() + value % N;
    if (columns.active())
      partials.of(value / N, 0)[column * columns.parts + columns.part()] = total;
  }
}

// Each of a plane's elements is a column of its own.
template <class T, int N>
__device__ __forceinline__ Pack<Acc<T>, N> pivots_from(const T* x, const ChannelShape& shape,
                                                       const Columns<N>& columns) {
  return columns.by_channel([&](int64_t at) { return channel_pivot(x, shape, at / shape.inner); });
}

template <class A>
__device__ __forceinline__ void add_deviation(A value, A pivot, A& sum, A& squares) {
  const A deviation = value - pivot;
  sum += deviation;
  squares += deviation * deviation;
}

// A block a channel.
template <class T>
RDFML_KERNEL finish_moments_kernel(const T* x, ChannelShape shape, Partials partials,
                                   double* stats) {
  const int64_t channel = blockIdx.x;
  const double sum = partials.total(0, channel), squares = partials.total(1, channel);
  if (threadIdx.x != 0) return;
  finish_moments(channel_pivot(x, shape, channel), sum, squares, shape.count(), stats[channel],
                 stats[shape.channels + channel]);
}

}  // namespace
}  // namespace rdfml
