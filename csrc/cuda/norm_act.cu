#include "common/norm_act.h"
#include "cuda/channel_sums.cuh"

namespace rdfml {
namespace {

template <int N>
using Codes = Pack<uint8_t, N>;

// A kernel holds registers for its dearest branch, so each kind of pooling has kernels of its own.
enum class Window { kNone, kMax, kMean };

// Blocks on a multiprocessor. Four leave a thread 64 registers, and three leave it 80. The
// constants of eight channels, or of doubles, need the latter. Unrolled loops would need more.
template <class T>
constexpr int kResident = sizeof(T) == 4 ? 4 : 3;

template <class A>
__device__ __forceinline__ A sigmoid(A z) {
  return 1 / (1 + std::exp(-z));
}

struct Position {
  int64_t image, row, column;

  __device__ __forceinline__ Position(const ImageShape& shape, int64_t pixel) {
    const int64_t line = pixel / shape.width;
    image = line / shape.height;
    row = line - image * shape.height;
    column = pixel - line * shape.width;
  }
};

template <class T, int N, Window W>
RDFML_SHARING_KERNEL(kResident<T>)
norm_act_kernel(NormAct a, Columns<N> columns, Partials partials) {
  using A = Acc<T>;
  using Values = Pack<A, N>;
  const T *x = static_cast<const T*>(a.x), *residual = static_cast<const T*>(a.residual);
  const int64_t channel = columns.channel(), step = columns.step;
  const auto norms = columns.by_channel([&](int64_t own) {
    const Norm<A> norm = a.norm<A>(own);
    if (columns.part() == 0) a.record(own, norm);
    return norm;
  });
  Values sums{}, squares{}, pivots{};
  if (a.stats && W == Window::kNone) pivots = pivots_from(x, a.in.by_channel(), columns);
  const auto measure = [&](const Values& values) {
    for (int i = 0; i < N; ++i) add_deviation(values[i], pivots[i], sums[i], squares[i]);
  };
  if (columns.active()) {
    const Activation<A> act = a.activation<A>();
    const auto input = [&](Values values, int64_t at) {
      for (int i = 0; i < N; ++i) values[i] = norms[i](values[i]);
      if (!residual) return values;
      const Values added = load<N>(residual + at);
      for (int i = 0; i < N; ++i) values[i] += added[i];
      return values;
    };
    const auto activated = [&](A z) { return a.smooth ? z * sigmoid(z) : act(z); };
#pragma unroll 1
    for (int64_t pixel = columns.first_row(); pixel < a.out.pixels(); pixel += step) {
      const int64_t to = pixel * a.in.channels + channel;
      Values best{};
      Codes<N> codes{};
      if constexpr (W == Window::kMean) {
        const Position own(a.out, pixel);
#pragma unroll 1
        for (int place = 0; place < 4; ++place) {
          const int64_t at =
              a.in.pixel(own.image, 2 * own.row + place / 2, 2 * own.column + place % 2) + channel;
          const Values z = input(load<N>(x + at), at);
          for (int i = 0; i < N; ++i) best[i] += activated(z[i]) / 4;
        }
      } else if constexpr (W == Window::kMax) {
        const Position own(a.out, pixel);
        const Interval rows = a.pool.inputs(own.row, a.in.height);
        const Interval across = a.pool.inputs(own.column, a.in.width);
        const int height = rows.end - rows.begin, width = across.end - across.begin;
        const int64_t corner = a.in.pixel(own.image, rows.begin, across.begin) + channel;
        const int first_place = a.pool.place(rows.begin, own.row) * a.pool.size +
                                a.pool.place(across.begin, own.column);
#pragma unroll 1
        for (int row = 0; row < height; ++row) {
#pragma unroll 1
          for (int column = 0; column < width; ++column) {
            const int64_t at = corner + (row * a.in.width + column) * a.in.channels;
            const Values z = input(load<N>(x + at), at);
            const bool first = row == 0 && column == 0;
            const int place = first_place + row * a.pool.size + column;
            for (int i = 0; i < N; ++i) {
              codes[i] = first || z[i] > best[i] ? place : codes[i];
              best[i] = first || z[i] > best[i] || z[i] != z[i] ? z[i] : best[i];
            }
          }
        }
      } else {
        const Values values = load<N>(x + to);
        measure(values);
        best = input(values, to);
      }
      if constexpr (W != Window::kMean) {
        if (a.codes) {
          for (int i = 0; i < N; ++i) codes[i] |= act.template code<int>(best[i]);
          *reinterpret_cast<Codes<N>*>(a.codes + to) = codes;
        }
        for (int i = 0; i < N; ++i) best[i] = activated(best[i]);
      }
      store<N>(static_cast<T*>(a.y) + to, best);
    }
  }
  if (!a.stats) return;
  if (W != Window::kNone) {  // Windows may overlap, and may leave pixels out.
    pivots = pivots_from(x, a.in.by_channel(), columns);
    const int64_t end = columns.active() ? a.in.pixels() : 0;
#pragma unroll 2
    for (int64_t pixel = columns.first_row(); pixel < end; pixel += step) {
      measure(load<N>(x + pixel * a.in.channels + channel));
    }
  }
  write_partials(columns, sums, squares, partials);
}

// The gradient that reaches the sum of BatchNorm's output and the residual.
template <class T, int N, Window W>
struct Incoming {
  using A = Acc<T>;
  using Values = Pack<A, N>;
  int64_t channel;

  // A row of the table. It stays in the cache, where keeping it would take a register a channel.
  __device__ __forceinline__ Values field(const NormActBackward& a, int row) const {
    return load<N>(static_cast<const A*>(a.table) + row * a.in.channels + channel);
  }
  __device__ __forceinline__ Values centred(const NormActBackward& a, Values x) const {
    const Values mean = field(a, 0);
    for (int i = 0; i < N; ++i) x[i] -= mean[i];
    return x;
  }

  __device__ __forceinline__ Values at(const NormActBackward& a, int64_t pixel,
                                       const Values& x) const {
    const Activation<A> act = a.activation<A>();
    const T* grad_y = static_cast<const T*>(a.grad_y);
    const auto codes_at = [&](int64_t at) {
      return a.codes ? *reinterpret_cast<const Codes<N>*>(a.codes + at) : Codes<N>{};
    };
    if (W != Window::kMax) {
      int64_t to = pixel * a.in.channels;
      if constexpr (W == Window::kMean) {
        const Position own(a.in, pixel);
        if (own.row / 2 == a.out.height || own.column / 2 == a.out.width) return {};
        to = a.out.pixel(own.image, own.row / 2, own.column / 2);
      }
      Values grad = load<N>(grad_y + to + channel);
      if (W == Window::kNone && (a.codes || !a.x)) {
        const Codes<N> codes = codes_at(to + channel);
        for (int i = 0; i < N; ++i) grad[i] = act.gradient(grad[i], int{codes[i]});
        return grad;
      }
      const Values deviation = centred(a, x), scale = field(a, 1), bias = field(a, 2);
      for (int i = 0; i < N; ++i) {
        const A z = deviation[i] * scale[i] + bias[i];
        const A share = W == Window::kMean ? grad[i] / 4 : grad[i];
        grad[i] = a.smooth ? silu_gradient(share, z, sigmoid(z))
                           : act.gradient(share, act.template code<int>(z));
      }
      return grad;
    }
    const Position own(a.in, pixel);
    const Interval rows = a.pool.windows(own.row, a.out.height);
    const Interval across = a.pool.windows(own.column, a.out.width);
    Values total{};
#pragma unroll 1
    for (int64_t row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
      for (int64_t column = across.begin; column < across.end; ++column) {
        const int64_t window = a.out.pixel(own.image, row, column) + channel;
        const Values grad = load<N>(grad_y + window);
        const Codes<N> codes = codes_at(window);
        const int place =
            a.pool.place(own.row, row) * a.pool.size + a.pool.place(own.column, column);
        for (int i = 0; i < N; ++i) {
          total[i] += (codes[i] & kWinnerBits) == place ? act.gradient(grad[i], codes[i]) : 0;
        }
      }
    }
    return total;
  }
};

template <class T, int N, Window W>
RDFML_SHARING_KERNEL(kResident<T>)
affine_sums_kernel(NormActBackward a, Columns<N> columns, Partials partials) {
  Pack<Acc<T>, N> by_scale{}, by_bias{};
  if (columns.active()) {
    const Incoming<T, N, W> incoming{columns.channel()};
    const int64_t step = columns.step;
#pragma unroll 1
    for (int64_t pixel = columns.first_row(); pixel < a.in.pixels(); pixel += step) {
      const int64_t at = pixel * a.in.channels + incoming.channel;
      const auto x = load<N>(static_cast<const T*>(a.x) + at);
      const auto grad = incoming.at(a, pixel, x), deviation = incoming.centred(a, x);
      for (int i = 0; i < N; ++i) {
        by_scale[i] += grad[i] * deviation[i];
        by_bias[i] += grad[i];
      }
    }
  }
  write_partials(columns, by_scale, by_bias, partials);
}

// A block a channel.
template <class A>
RDFML_KERNEL finish_affine_kernel(NormActBackward a, Partials partials, double* all_grad_stats) {
  const double by_scale = partials.total(0, blockIdx.x), by_bias = partials.total(1, blockIdx.x);
  if (threadIdx.x == 0) a.finish<A>(blockIdx.x, by_scale, by_bias, all_grad_stats);
}

template <class T, int N, Window W>
RDFML_SHARING_KERNEL(kResident<T>)
norm_act_backward_kernel(NormActBackward a, Columns<N> columns, const double* grad_stats) {
  using A = Acc<T>;
  Pack<MomentLine<A>, N> lines{};
  if (grad_stats) {
    lines = columns.by_channel([&](int64_t own) {
      return moment_line<A>(a.stats, grad_stats, 1, a.in.by_channel(), own);
    });
  }
  if (!columns.active()) return;
  const Incoming<T, N, W> incoming{columns.channel()};
  const int64_t channel = incoming.channel, step = columns.step;
#pragma unroll 1
  for (int64_t pixel = columns.first_row(); pixel < a.in.pixels(); pixel += step) {
    const int64_t at = pixel * a.in.channels + channel;
    const auto x = a.x ? load<N>(static_cast<const T*>(a.x) + at) : Pack<A, N>{};
    auto grad = incoming.at(a, pixel, x);
    if (a.grad_residual) store<N>(static_cast<T*>(a.grad_residual) + at, grad);
    const auto scale = incoming.field(a, 1);
    for (int i = 0; i < N; ++i) {
      grad[i] = grad[i] * scale[i] + (grad_stats ? lines[i](x[i]) : 0);
    }
    if (a.grad_x) store<N>(static_cast<T*>(a.grad_x) + at, grad);
  }
}

template <class T, int N, Window W>
void forward(const NormAct& a, Context& context) {
  const Columns<N> columns(a.in.pixels(), a.in.channels);
  const Partials partials(context, a.in.channels, a.stats ? columns.parts : 0);
  start(norm_act_kernel<T, N, W>, columns.blocks(), context, a, columns, partials);
  if (!a.stats) return;
  start(finish_moments_kernel<T>, a.in.channels, context, static_cast<const T*>(a.x),
        a.in.by_channel(), partials, a.stats);
}

template <class T, int N, Window W>
void backward(const NormActBackward& a, Context& context) {
  const Columns<N> columns(a.in.pixels(), a.in.channels);
  double* all_grad_stats = a.training ? context.scratch<double>(2 * a.in.channels) : nullptr;
  if (a.grad_affine) {
    const Partials partials(context, a.in.channels, columns.parts);
    start(affine_sums_kernel<T, N, W>, columns.blocks(), context, a, columns, partials);
    start(finish_affine_kernel<Acc<T>>, a.in.channels, context, a, partials, all_grad_stats);
  }
  if (!a.grad_x && !a.grad_residual) return;
  start(norm_act_backward_kernel<T, N, W>, columns.blocks(), context, a, columns,
        a.training ? all_grad_stats : a.grad_stats);
}

// Calls f.operator()<T, N, W>().
template <class F>
void dispatch_layer(const NormActLayer& a, std::initializer_list<const void*> pointers, F&& f) {
  dispatch_packed(a.dtype, {a.in.channels}, pointers, [&](auto type, auto width) {
    using T = decltype(type);
    constexpr int N = decltype(width)::value;
    if (a.average) return f.template operator()<T, N, Window::kMean>();
    if (a.pool.active()) return f.template operator()<T, N, Window::kMax>();
    f.template operator()<T, N, Window::kNone>();
  });
}

}  // namespace

template <>
void launch(const NormAct& a, Context& context) {
  dispatch_layer(a, {a.x, a.residual, a.y, a.codes},
                 [&]<class T, int N, Window W> { forward<T, N, W>(a, context); });
}

template <>
void launch(const NormActBackward& a, Context& context) {
  dispatch_layer(a, {a.grad_y, a.x, a.table, a.codes, a.grad_x, a.grad_residual},
                 [&]<class T, int N, Window W> { backward<T, N, W>(a, context); });
}

}  // namespace rdfml
