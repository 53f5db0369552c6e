#include "cuda/channel_sums.cuh"

namespace rdfml {
namespace {

// Shares out contiguous data: `parts` blocks a channel.
template <int N>
struct Planes {
  ChannelShape shape;
  int64_t parts;

  explicit Planes(const ChannelShape& shape)
      : shape(shape), parts(parts_for(shape.count() / N, shape.channels)) {}
  int64_t blocks() const { return shape.channels * parts; }

  __device__ int64_t part() const { return blockIdx.x / shape.channels; }
  __device__ int64_t channel() const { return blockIdx.x % shape.channels; }

  // Calls use(offset, pack) for each of this thread's packs of x, with no division in the loop.
  template <class T, class Use>
  __device__ __forceinline__ void each(const T* x, const Use& use) const {
    struct Placed {
      Raw<T, N> raw;
      int64_t at;
    };
    const int64_t first = (part() * kThreads + threadIdx.x) * N, step = parts * kThreads * N;
    const int64_t sample = shape.channels * shape.inner, inner_step = step % shape.inner;
    const int64_t advance = step / shape.inner * sample + inner_step;
    int64_t inner = first % shape.inner;
    int64_t at = first / shape.inner * sample + channel() * shape.inner + inner;
    const auto next = [&](int64_t) {
      const Placed placed{fetch<N>(x + at), at};
      const bool carry = (inner += inner_step) >= shape.inner;
      at += advance + (carry ? sample - shape.inner : 0);
      inner -= carry ? shape.inner : 0;
      return placed;
    };
    each_ahead<kAhead<N>>(first, step, shape.count(), next, [&](int64_t, const Placed& placed) {
      use(placed.at, widen(placed.raw));
    });
  }
};

template <class T, int N>
RDFML_SHARING_KERNEL(3)
plane_sums_kernel(const T* x, Planes<N> planes, Partials partials) {
  const Acc<T> pivot = channel_pivot(x, planes.shape, planes.channel());
  Pack<Acc<T>, N> sums{}, squares{};
  planes.each(x, [&](int64_t, const auto& values) {
    for (int i = 0; i < N; ++i) add_deviation(values[i], pivot, sums[i], squares[i]);
  });
  for (int i = 1; i < N; ++i) {
    sums[0] += sums[i];
    squares[0] += squares[i];
  }
  const double sum = block_sum<double>(sums[0]), sum_squares = block_sum<double>(squares[0]);
  if (threadIdx.x != 0) return;
  partials.of(0, planes.channel())[planes.part()] = sum;
  partials.of(1, planes.channel())[planes.part()] = sum_squares;
}

template <class T, int N>
RDFML_SHARING_KERNEL(3)
column_sums_kernel(const T* x, ChannelShape shape, Columns<N> columns, Partials partials) {
  Pack<Acc<T>, N> sums{}, squares{};
  const auto pivots = pivots_from(x, shape, columns);
  if (columns.active()) {
    columns.template each<kAhead<N>>(
        shape.outer, [&](int64_t at) { return fetch<N>(x + at); },
        [&](int64_t, const auto& raw) {
          const auto values = widen(raw);
          for (int i = 0; i < N; ++i) add_deviation(values[i], pivots[i], sums[i], squares[i]);
        });
  }
  write_partials(columns, sums, squares, partials);
}

// One block.
template <class A>
RDFML_KERNEL stat_gap_kernel(StatGap a) {
  double loss = 0;
  for (int moment = 0; moment < 2; ++moment) {
    const AnyArray target = moment == 0 ? a.running_mean : a.running_var;
    const double* stats = a.stats + moment * a.channels;
    double squares = 0;
    for (int64_t c = threadIdx.x; c < a.channels; c += kThreads)
      squares += (stats[c] - target[c]) * (stats[c] - target[c]);
    const double norm = sqrt(block_sum(squares));
    for (int64_t c = threadIdx.x; c < a.channels; c += kThreads) {
      a.grad_stats[moment * a.channels + c] = norm_gradient(stats[c] - target[c], norm, a.squared);
    }
    loss += a.squared ? norm * norm : norm;
  }
  if (threadIdx.x == 0) *static_cast<A*>(a.loss) = static_cast<A>(loss);
}

template <class A>
__device__ __forceinline__ MomentLine<A> line_of(const MomentsBackward& a, int64_t channel) {
  return moment_line<A>(a.stats, a.grad_stats, a.factor.data ? a.factor[0] : 1, a.shape, channel);
}

template <class T, int N>
RDFML_SHARING_KERNEL(3)
plane_backward_kernel(MomentsBackward a, Planes<N> planes) {
  const auto line = line_of<Acc<T>>(a, planes.channel());
  planes.each(static_cast<const T*>(a.x), [&](int64_t at, auto values) {
    for (int i = 0; i < N; ++i) values[i] = line(values[i]);
    store<N>(static_cast<T*>(a.grad_x) + at, values);
  });
}

template <class T, int N>
RDFML_SHARING_KERNEL(3)
column_backward_kernel(MomentsBackward a, Columns<N> columns) {
  const auto lines =
      columns.by_channel([&](int64_t at) { return line_of<Acc<T>>(a, at / a.shape.inner); });
  if (!columns.active()) return;
  columns.template each<kAhead<N>>(
      a.shape.outer, [&](int64_t at) { return fetch<N>(static_cast<const T*>(a.x) + at); },
      [&](int64_t at, const auto& raw) {
        auto values = widen(raw);
        for (int i = 0; i < N; ++i) values[i] = lines[i](values[i]);
        store<N>(static_cast<T*>(a.grad_x) + at, values);
      });
}

// Shares out channels-last images: a block has a few packs of channels of one image, in all its
// rows.
template <int N>
struct SampleTiles {
  ChannelShape shape;
  int64_t samples, tiles;
  static constexpr int kAcross = 8, kDown = kThreads / kAcross;

  SampleTiles(const ChannelShape& shape, int64_t samples)
      : shape(shape), samples(samples), tiles(ceil_div(shape.channels, kAcross * N)) {}

  int64_t blocks() const { return samples * tiles; }
  __device__ int64_t sample() const { return blockIdx.x / tiles; }
  __device__ int64_t first_channel() const { return blockIdx.x % tiles * kAcross * N; }
  __device__ int64_t channel() const { return first_channel() + threadIdx.x % kAcross * N; }

  // Calls use(offset, values) for this thread's pack in each of its rows of the image x.
  template <class T, class Use>
  __device__ __forceinline__ void each(const T* x, const Use& use) const {
    if (channel() >= shape.channels) return;
    each_ahead<kAhead<N>>(
        threadIdx.x / kAcross * shape.channels + channel(), kDown * shape.channels, shape.numel(),
        [&](int64_t at) { return fetch<N>(x + at); },
        [&](int64_t at, const auto& raw) { use(at, widen(raw)); });
  }
};

template <class T, int N>
RDFML_KERNEL sample_moments_kernel(Moments a, SampleTiles<N> tiles) {
  constexpr int kAcross = SampleTiles<N>::kAcross;
  __shared__ Acc<T> pivots[kAcross * N], staged[2 * N][kThreads + 1];
  const T* x = static_cast<const T*>(a.x) + tiles.sample() * a.shape.numel();
  const int own = threadIdx.x;
  const int64_t channel = tiles.first_channel() + own;
  const bool finishes = own < kAcross * N && channel < a.shape.channels;
  if (own < kAcross * N) pivots[own] = finishes ? channel_pivot(x, a.shape, channel) : 0;
  __syncthreads();
  Pack<Acc<T>, N> pivot, sums{}, squares{};
  for (int i = 0; i < N; ++i) pivot[i] = pivots[own % kAcross * N + i];
  tiles.each(x, [&](int64_t, const auto& values) {
    for (int i = 0; i < N; ++i) add_deviation(values[i], pivot[i], sums[i], squares[i]);
  });
  for (int i = 0; i < N; ++i) {
    staged[i][own] = sums[i];
    staged[N + i][own] = squares[i];
  }
  __syncthreads();
  if (!finishes) return;
  double sum = 0, sum_squares = 0;
  for (int thread = own / N; thread < kThreads; thread += kAcross) {
    sum += staged[own % N][thread];
    sum_squares += staged[N + own % N][thread];
  }
  double* mean = a.stats + tiles.sample() * a.shape.channels + channel;
  finish_moments(pivots[own], sum, sum_squares, a.shape.outer, *mean,
                 mean[tiles.samples * a.shape.channels]);
}

template <class T, int N>
RDFML_KERNEL sample_backward_kernel(MomentsBackward a, SampleTiles<N> tiles) {
  constexpr int kAcross = SampleTiles<N>::kAcross;
  __shared__ MomentLine<Acc<T>> staged[kAcross * N];
  const int own = threadIdx.x;
  const int64_t channels = a.shape.channels, channel = tiles.first_channel() + own;
  if (own < kAcross * N) {
    const ChannelShape apart{a.shape.outer, tiles.samples * channels, 1};
    const int64_t index = tiles.sample() * channels + (channel < channels ? channel : 0);
    staged[own] = moment_line<Acc<T>>(a.stats, a.grad_stats, 1, apart, index);
  }
  __syncthreads();
  Pack<MomentLine<Acc<T>>, N> lines;
  for (int i = 0; i < N; ++i) lines[i] = staged[own % kAcross * N + i];
  const int64_t image = tiles.sample() * a.shape.numel();
  tiles.each(static_cast<const T*>(a.x) + image, [&](int64_t at, auto values) {
    for (int i = 0; i < N; ++i) values[i] = lines[i](values[i]);
    store<N>(static_cast<T*>(a.grad_x) + image + at, values);
  });
}

// Small planes such as 7x7 cannot be read in packs, but whole samples can. With enough of those,
// each element of a sample is a column, as each channel of channels-last data is.
bool by_columns(const ChannelShape& shape) {
  return shape.inner == 1 || (shape.inner % 8 != 0 && shape.inner < 1024 && shape.outer >= 32);
}

int64_t run_length(const ChannelShape& shape) {
  return by_columns(shape) ? shape.channels * shape.inner : shape.inner;
}

}  // namespace

template <>
void launch(const Moments& a, Context& context) {
  dispatch_packed(a.dtype, {run_length(a.shape)}, {a.x}, [&](auto type, auto width) {
    using T = decltype(type);
    constexpr int N = decltype(width)::value;
    const T* x = static_cast<const T*>(a.x);
    const Columns<N> columns(a.shape.outer, a.shape.channels * a.shape.inner);
    const Planes<N> planes(a.shape);
    const Partials partials(context, a.shape.channels,
                            by_columns(a.shape) ? a.shape.inner * columns.parts : planes.parts);
    if (by_columns(a.shape)) {
      start(column_sums_kernel<T, N>, columns.blocks(), context, x, a.shape, columns, partials);
    } else {
      start(plane_sums_kernel<T, N>, planes.blocks(), context, x, planes, partials);
    }
    start(finish_moments_kernel<T>, a.shape.channels, context, x, a.shape, partials, a.stats);
  });
}

template <>
void launch(const SampleMoments& a, Context& context) {
  dispatch_packed(a.one.dtype, {a.one.shape.channels}, {a.one.x}, [&](auto type, auto width) {
    constexpr int N = decltype(width)::value;
    const SampleTiles<N> tiles(a.one.shape, a.samples);
    start(sample_moments_kernel<decltype(type), N>, tiles.blocks(), context, a.one, tiles);
  });
}

template <>
void launch(const SampleMomentsBackward& a, Context& context) {
  const MomentsBackward& one = a.one;
  dispatch_packed(one.dtype, {one.shape.channels}, {one.x, one.grad_x}, [&](auto type, auto width) {
    constexpr int N = decltype(width)::value;
    const SampleTiles<N> tiles(one.shape, a.samples);
    start(sample_backward_kernel<decltype(type), N>, tiles.blocks(), context, one, tiles);
  });
}

template <>
void launch(const StatGap& a, Context& context) {
  start(a.dtype == DType::Double ? stat_gap_kernel<double> : stat_gap_kernel<float>, 1, context, a);
}

template <>
void launch(const MomentsBackward& a, Context& context) {
  dispatch_packed(a.dtype, {run_length(a.shape)}, {a.x, a.grad_x}, [&](auto type, auto width) {
    using T = decltype(type);
    constexpr int N = decltype(width)::value;
    if (by_columns(a.shape)) {
      const Columns<N> columns(a.shape.outer, a.shape.channels * a.shape.inner);
      start(column_backward_kernel<T, N>, columns.blocks(), context, a, columns);
    } else {
      const Planes<N> planes(a.shape);
      start(plane_backward_kernel<T, N>, planes.blocks(), context, a, planes);
    }
  });
}

}  // namespace rdfml
