#include "common/norm_act.h"

#include "cpu/channel_sums.h"
#include "cpu/norm.h"
#include "cpu/sigmoid.h"

namespace rdfml::RDFML_ISA {
namespace {

// BatchNorm's output at one pixel, as a function of a channel and a number of lanes.
template <class T>
RDFML_INLINE auto normalised(const Acc<T>* table, int64_t channels, const T* pixel) {
  return [=](int64_t c, int64_t n)
             RDFML_INLINE_LAMBDA { return norm_at(table, channels, c, n)(load(pixel + c, n)); };
}

// What a forward pass reads and writes, under their own types.
template <class T>
struct Forward : NormActLayer {
  const T *x, *residual;
  const Acc<T>* table;
  T* y;
  uint8_t* codes;
  Activation<Acc<T>> act;

  explicit Forward(const NormAct& a)
      : NormActLayer(a),
        x(static_cast<const T*>(a.x)),
        residual(static_cast<const T*>(a.residual)),
        table(static_cast<const Acc<T>*>(a.table)),
        y(static_cast<T*>(a.y)),
        codes(a.codes),
        act(a.activation<Acc<T>>()) {}

  RDFML_INLINE Vec<T> input(const Norm<Vec<T>>& norm, int64_t at, int64_t n) const {
    const Vec<T> z = norm(load(x + at, n));
    return residual ? z + load(residual + at, n) : z;
  }

  RDFML_INLINE Vec<T> activated(Vec<T> z) const {
    return swish == kSilu ? z * sigmoid(z) : swish ? hard_swish(z) : act(z);
  }

  RDFML_INLINE void output(Vec<T> z, Ints<T> winner, int64_t at, int64_t n) const {
    store(y + at, act(z), n);
    if (codes) store_small<T>(codes + at, winner | act.template code<Ints<T>>(z), n);
  }

  RDFML_INLINE void pixels(int64_t begin, int64_t end) const {
    for (int64_t at = begin * in.channels; at < end * in.channels; at += in.channels) {
      for_each_vector<T>(in.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        output(input(norm_at(table, in.channels, c, n), at + c, n), Ints<T>{}, at + c, n);
      });
    }
  }

  RDFML_INLINE void swish_pixels(int64_t begin, int64_t end) const {
    for (int64_t at = begin * in.channels; at < end * in.channels; at += in.channels) {
      const auto z_at = normalised(table, in.channels, x + at);
      if (swish == kHardSwish) {
        for_each_vector<T>(in.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
          store(y + at + c, hard_swish(z_at(c, n)), n);
        });
        continue;
      }
      for_each_sigmoid<T>(in.channels, z_at,
                          [&](int64_t c, int64_t n, Vec<T> z, Vec<T> gate)
                              RDFML_INLINE_LAMBDA { store(y + at + c, z * gate, n); });
    }
  }

  RDFML_INLINE void row_of_means(int64_t image, int64_t row) const {
    for (int64_t column = 0; column < out.width; ++column) {
      const int64_t corner = in.pixel(image, 2 * row, 2 * column);
      for_each_vector<T>(in.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        const auto norm = norm_at(table, in.channels, c, n);
        Vec<T> total{};
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          total += activated(norm(load(x + corner + in.pixel(0, i / 2, i % 2) + c, n)));
        }
        store(y + out.pixel(image, row, column) + c, total / 4, n);
      });
    }
  }

  // A place outside the image reads the nearest inside, which it then cannot beat.
  template <int Size>
  RDFML_INLINE void row_of_windows(int64_t image, int64_t row) const {
    const Interval rows = pool.inputs(row, in.height);
    for (int64_t column = 0; column < out.width; ++column) {
      const Interval columns = pool.inputs(column, in.width);
      const int first = pool.place(rows.begin, row) * Size + pool.place(columns.begin, column);
      const int64_t corner = in.pixel(image, rows.begin, columns.begin);
      const int64_t last_row = rows.end - rows.begin - 1, last = columns.end - columns.begin - 1;
      for_each_vector<T>(in.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        const auto norm = norm_at(table, in.channels, c, n);
        Vec<T> best = input(norm, corner + c, n), nan{};
        Ints<T> winner = Ints<T>{} + first;
#pragma GCC unroll 9
        for (int i = 1; i < Size * Size; ++i) {
          const int64_t step = in.pixel(0, lesser(i / Size, last_row), lesser(i % Size, last));
          const Vec<T> z = input(norm, corner + step + c, n);
          winner = z > best ? Ints<T>{} + (first + i) : winner;
          best = z > best ? z : best;
          nan = z == z ? nan : z;
        }
        output(best + nan, winner, out.pixel(image, row, column) + c, n);
      });
    }
  }
};

template <class T>
void forward(const NormAct& a, Context& context) {
  const int64_t channels = a.in.channels;
  for (int64_t c = 0; c < channels; ++c) a.record(c, a.norm<Acc<T>>(c));
  const Forward<T> f(a);
  const Acc<T>* pivots = a.stats ? channel_pivots(f.x, a.in.by_channel(), context) : nullptr;
  // A band of pixels comes from memory for its moments, and from the cache for its outputs.
  const int64_t band = a.pool.active() ? 2 * a.in.width : greater(16, 4096 / channels);
  const int64_t bands = a.pool.active() ? a.in.batch * a.out.height : ceil_div(a.in.pixels(), band);
  const Partition split(bands, kElementsPerThread / 2 / (band * channels));
  const ChannelSums sums(context, a.stats ? split.parts : 0, channels);
  parallel_for(split.parts, split.step * band * channels, [=](int64_t part) {
    double* totals = pivots ? sums.cleared(part) : nullptr;
    const auto measure = [&](int64_t begin, int64_t end) RDFML_INLINE_LAMBDA {
      if (pivots) add_rows(f.x + begin * channels, end - begin, channels, pivots, totals);
    };
    for (int64_t i = split.begin(part); i < split.end(part); ++i) {
      if (!f.pool.active()) {
        const int64_t end = lesser(f.in.pixels(), (i + 1) * band);
        measure(i * band, end);
        f.swish ? f.swish_pixels(i * band, end) : f.pixels(i * band, end);
        continue;
      }
      const int64_t image = i / f.out.height, row = i % f.out.height, top = image * f.in.height;
      const int64_t end = row + 1 == f.out.height ? f.in.height : 2 * row + 2;
      measure((top + 2 * row) * f.in.width, (top + end) * f.in.width);
      f.average          ? f.row_of_means(image, row)
      : f.pool.size == 2 ? f.template row_of_windows<2>(image, row)
                         : f.template row_of_windows<3>(image, row);
    }
  });
  if (a.stats) sums.finish(pivots, a.in.pixels(), a.stats);
}

// The gradient that reaches the sum of BatchNorm's output and the residual.
template <class T>
struct Incoming : NormActLayer {
  const T *grad_y, *x;
  const Acc<T>* table;
  const uint8_t* codes;
  Activation<Acc<T>> act;

  explicit Incoming(const NormActBackward& a)
      : NormActLayer(a),
        grad_y(static_cast<const T*>(a.grad_y)),
        x(static_cast<const T*>(a.x)),
        table(static_cast<const Acc<T>*>(a.table)),
        codes(a.codes),
        act(a.activation<Acc<T>>()) {}

  // Calls body(gradient, offset, channel, lanes) on each vector in a row, counted over the batch.
  template <class F>
  RDFML_INLINE void each(int64_t line, const F& body) const {
    if (swish || average) return recomputed(line, body);
    if (!pool.active()) return unpooled(line, body);
    pool.size == 2 ? pooled<1>(line, body) : pooled<4>(line, body);
  }

  // As `each`, from what an earlier pass left in `grad`.
  template <class F>
  RDFML_INLINE void stored(const T* grad, int64_t line, const F& body) const {
    for (int64_t at = in.pixel(0, line, 0); at < in.pixel(0, line + 1, 0); at += in.channels) {
      for_each_vector<T>(in.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        body(load(grad + at + c, n), at + c, c, n);
      });
    }
  }

  template <class F>
  RDFML_INLINE void unpooled(int64_t line, const F& body) const {
    for (int64_t at = in.pixel(0, line, 0); at < in.pixel(0, line + 1, 0); at += in.channels) {
      for_each_vector<T>(in.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        Ints<T> code{};
        if (codes) {
          code = load_small<T>(codes + at + c, n);
        } else if (x) {
          code = act.template code<Ints<T>>(norm_at(table, in.channels, c, n)(load(x + at + c, n)));
        }
        body(act.gradient(load(grad_y + at + c, n), code), at + c, c, n);
      });
    }
  }

  template <class F>
  RDFML_INLINE void recomputed(int64_t line, const F& body) const {
    const int64_t image = line / in.height, row = line % in.height >> average;
    const Acc<T> share = average ? 0.25 : 1;
    for (int64_t column = 0; column < in.width; ++column) {
      const int64_t at = in.pixel(0, line, column), to = out.pixel(image, row, column >> average);
      const bool used = row < out.height && column >> average < out.width;
      const auto z_at = normalised(table, in.channels, x + at);
      const auto grad_at = [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        return used ? load(grad_y + to + c, n) * share : Vec<T>{};
      };
      if (swish == kSilu) {
        for_each_sigmoid<T>(in.channels, z_at,
                            [&](int64_t c, int64_t n, Vec<T> z, Vec<T> gate) RDFML_INLINE_LAMBDA {
                              body(silu_gradient(grad_at(c, n), z, gate), at + c, c, n);
                            });
        continue;
      }
      for_each_vector<T>(in.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        const Vec<T> z = z_at(c, n), grad = grad_at(c, n);
        body(swish ? hard_swish_gradient(grad, z)
                   : act.gradient(grad, act.template code<Ints<T>>(z)),
             at + c, c, n);
      });
    }
  }

  // A pixel lies in at most `Windows` windows.
  template <int Windows, class F>
  RDFML_INLINE void pooled(int64_t line, const F& body) const {
    const int64_t image = line / in.height, row = line % in.height;
    const Interval rows = pool.windows(row, out.height);
    for (int64_t column = 0; column < in.width; ++column) {
      const Interval columns = pool.windows(column, out.width);
      const int64_t corner = out.pixel(image, rows.begin, columns.begin);
      const int first = pool.place(row, rows.begin) * pool.size + pool.place(column, columns.begin);
      const int64_t down = rows.end - rows.begin, across = columns.end - columns.begin;
      for_each_vector<T>(in.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        Vec<T> total{};
#pragma GCC unroll 4
        for (int i = 0; i < Windows; ++i) {
          if (i / 2 >= down || i % 2 >= across) continue;
          const int64_t window = corner + out.pixel(0, i / 2, i % 2) + c;
          const Ints<T> code = load_small<T>(codes + window, n);
          const Vec<T> grad = act.gradient(load(grad_y + window, n), code);
          const int place = first - 2 * (i / 2 * pool.size + i % 2);
          total = (code & kWinnerBits) == place ? total + grad : total;
        }
        body(total, in.pixel(0, line, column) + c, c, n);
      });
    }
  }
};

// The incoming gradient is left in `kept`, unless that is null.
template <class T>
void affine_gradients(const NormActBackward& a, double* all_grad_stats, T* kept, Context& context) {
  const int64_t channels = a.in.channels, line_size = a.in.width * channels;
  const int64_t run = greater(1, kRun / a.in.width), room = ceil_div(2 * channels, 16) * 16;
  const Incoming<T> incoming(a);
  const Partition lines(a.in.batch * a.in.height, kElementsPerThread / line_size);
  const ChannelSums sums(context, lines.parts, channels);
  Acc<T>* running = context.scratch<Acc<T>>(lines.parts * room);
  parallel_for(lines.parts, lines.step * line_size, [=](int64_t part) {
    double* totals = sums.cleared(part);
    Acc<T>* own = running + part * room;
    for (int64_t first = lines.begin(part); first < lines.end(part); first += run) {
      std::memset(own, 0, room * sizeof(Acc<T>));
      for (int64_t line = first; line < lesser(first + run, lines.end(part)); ++line) {
        incoming.each(line, [&](Vec<T> grad, int64_t at, int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
          const Vec<T> centred = load(incoming.x + at, n) - load(incoming.table + c, n);
          store(own + c, load(own + c, n) + grad * centred, n);
          store(own + channels + c, load(own + channels + c, n) + grad, n);
          if (kept) store(kept + at, grad, n);
        });
      }
      for (int64_t i = 0; i < 2 * channels; ++i) totals[i] += own[i];
    }
  });
  double* totals = context.scratch<double>(2 * channels);
  sums.total(totals);
  for (int64_t c = 0; c < channels; ++c) {
    a.finish<Acc<T>>(c, totals[c], totals[channels + c], all_grad_stats);
  }
}

template <class T>
void backward(const NormActBackward& a, Context& context) {
  const int64_t channels = a.in.channels;
  double* all_grad_stats = a.training ? context.scratch<double>(2 * channels) : nullptr;
  T *grad_x = static_cast<T*>(a.grad_x), *grad_residual = static_cast<T*>(a.grad_residual);
  // A sigmoid costs more than a trip through memory, but a narrow type would round the gradient.
  T* kept = a.swish == kSilu && a.grad_affine && std::is_same_v<T, Acc<T>> ? grad_x : nullptr;
  if (a.grad_affine) affine_gradients<T>(a, all_grad_stats, kept, context);
  if (!grad_x && !grad_residual) return;
  MomentLines<Acc<T>> lines;
  if (const double* grad_stats = a.training ? all_grad_stats : a.grad_stats) {
    lines = {a.stats, grad_stats, 1, a.in.by_channel(), context};
  }
  const Incoming<T> incoming(a);
  parallel_for(a.in.batch * a.in.height, a.in.width * channels, [=](int64_t line) {
    const auto finish = [&](Vec<T> grad, int64_t at, int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
      if (grad_residual) store(grad_residual + at, grad, n);
      if (!grad_x) return;
      grad *= load(incoming.table + channels + c, n);
      if (lines.centre) grad += lines.at(c, n)(load(incoming.x + at, n));
      store(grad_x + at, grad, n);
    };
    kept ? incoming.stored(kept, line, finish) : incoming.each(line, finish);
  });
}

}  // namespace

template <>
void run(const NormAct& a, Context& context) {
  dispatch(a.dtype, [&](auto type) { forward<decltype(type)>(a, context); });
}

template <>
void run(const NormActBackward& a, Context& context) {
  dispatch(a.dtype, [&](auto type) { backward<decltype(type)>(a, context); });
}

}  // namespace rdfml::RDFML_ISA
