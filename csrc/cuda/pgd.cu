#include "common/pgd.h"
#include "cuda/runtime.cuh"

namespace rdfml {
namespace {

// The packs of each input that a thread holds in an L2 step.
constexpr int kHeld = 4;
// By so many tiles the L2 step's sums run ahead of its writing: about as many as a card works on at
// once, and few enough that their inputs are still in its cache.
constexpr int64_t kLead = 256;
// The limits of so many channels fit in shared memory. Images with more are not read in packs.
constexpr int kStagedChannels = 64;

template <class T>
struct Nearest {
  __device__ __forceinline__ Acc<T> operator()(Acc<T> value) const {
    return widen(narrow<T, 2>({value, value}))[0];
  }
};

template <class T>
using Rounding = Nudging<T, Nearest<T>>;

template <class T, int N>
struct Inputs {
  Raw<T, N> adv, clean, grad;

  static __device__ __forceinline__ Inputs read(const PgdStep& a, int64_t at) {
    return {fetch<N>(static_cast<const T*>(a.adv) + at),
            fetch<N>(static_cast<const T*>(a.clean) + at),
            fetch<N>(static_cast<const T*>(a.grad) + at)};
  }
};

// The limits of one sample's channels. Every thread of the block must construct it.
template <class A, int N>
struct SampleLimits {
  const PgdStep& a;
  int64_t sample;
  const Limits<A>* staged;

  __device__ __forceinline__ SampleLimits(const PgdStep& a, int64_t sample) : a(a), sample(sample) {
    __shared__ Pack<Limits<A>, kStagedChannels> table;
    if (N > 1 && threadIdx.x < a.channels) table[threadIdx.x] = a.limits<A>(sample, threadIdx.x);
    __syncthreads();
    staged = table.at;
  }

  // Calls body(i, limits) for the sample's N elements from `first` on.
  template <class F>
  __device__ __forceinline__ void each(int64_t first, const F& body) const {
    if constexpr (N == 1) return body(0, a.limits<A>(sample, first / a.run % a.channels));
    const int64_t run = a.channels == 1 ? 0 : first / a.run;
    int channel = a.channels == 1 ? 0 : run % a.channels,
        left = lesser((run + 1) * a.run - first, N);
    Limits<A> limits = staged[channel];
    if (left == N) {
      for (int i = 0; i < N; ++i) body(i, limits);
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i, --left) {
      if (left == 0) {
        channel = channel + 1 == a.channels ? 0 : channel + 1;
        left = lesser(a.run, N);
        limits = staged[channel];
      }
      body(i, limits);
    }
  }
};

// A thread a pack, and `tiles` blocks a sample.
template <class T, int N>
RDFML_SHARING_KERNEL(4)
linf_kernel(PgdStep a, unsigned tiles) {
  using A = Acc<T>;
  const int64_t sample = blockIdx.x / tiles,
                first = (int64_t{blockIdx.x % tiles} * kThreads + threadIdx.x) * N;
  const int64_t at = sample * a.sample_size + first;
  Inputs<T, N> in;
  if (first < a.sample_size) in = Inputs<T, N>::read(a, at);
  const SampleLimits<A, N> limits(a, sample);
  if (first >= a.sample_size) return;
  Pack<A, N> result;
  limits.each(first, [&](int i, const Limits<A>& own) {
    result[i] = linf_step<Rounding<T>, A>(in.adv[i], in.clean[i], in.grad[i], own);
  });
  store<N>(static_cast<T*>(a.out) + at, result);
}

// Sums from which the length of any offset d + s * g follows, so that one pass finds all norms.
// g is the gradient times `root_scale` twice, which brings its largest value to one.
struct Sums {
  double root_scale, gg, dg, dd;
};

// What the step of one sample multiplies by.
template <class A>
struct Factors {
  A root_gain, shrink;

  static __device__ __forceinline__ Factors of(const PgdStep& a, int64_t sample, const Sums& sums) {
    const double step = sums.gg == 0 ? 0 : a.step_size.at(sample, 0);
    const double gain = sums.gg == 0 ? 0 : step / sqrt(sums.gg), apart = sums.dd + step * step;
    // The terms may cancel, so their rounding is allowed for on the side of the ball.
    const double squares = apart * (1 + (sizeof(A) == 4 ? 0x1p-22 : 0x1p-51)) +
                           (sums.dd == INFINITY ? 0 : 2 * gain * sums.dg);
    return {static_cast<A>(sums.gg == 0 ? 0 : sqrt(gain) * sums.root_scale),
            static_cast<A>(l2_shrink(a.eps.at(sample, 0), squares < 0 ? 0 : squares))};
  }
};

// A block's share of a sample, in registers. Past the sample's end it holds zeros.
template <class T, int N>
struct Tile {
  using A = Acc<T>;
  static constexpr int64_t kSize = kThreads * kHeld * N;

  const PgdStep& a;
  int64_t sample, first;
  Inputs<T, N> held[kHeld] = {};

  __device__ __forceinline__ Tile(const PgdStep& a, int64_t sample, int64_t index)
      : a(a), sample(sample), first(index * kSize + threadIdx.x * N) {
#pragma unroll
    for (int h = 0; h < kHeld; ++h) {
      if (place(h) < a.sample_size)
        held[h] = Inputs<T, N>::read(a, sample * a.sample_size + place(h));
    }
  }
  __device__ __forceinline__ int64_t place(int h) const { return first + h * kThreads * N; }

  __device__ __forceinline__ Sums sums() const {
    A peak = 0, gg = 0, dg = 0, dd = 0;
#pragma unroll
    for (const auto& in : held) {
      for (int i = 0; i < N; ++i) peak = std::fmax(peak, std::fabs(static_cast<A>(in.grad[i])));
    }
    peak = block_reduce(peak, [](A first, A second) { return std::fmax(first, second); });
    const A root_scale = peak == 0 ? 1 : 1 / std::sqrt(peak);
#pragma unroll
    for (const auto& in : held) {
      const auto adv = widen(in.adv), clean = widen(in.clean), grad = widen(in.grad);
      for (int i = 0; i < N; ++i) {
        const A g = grad[i] * root_scale * root_scale, d = adv[i] - clean[i];
        gg += g * g;
        dg += d * g;
        dd += d * d;
      }
    }
    return {peak == 0 ? INFINITY : root_scale, block_sum<double>(gg), block_sum<double>(dg),
            block_sum<double>(dd)};
  }

  __device__ __forceinline__ void write(const SampleLimits<A, N>& limits,
                                        const Factors<A>& factors) const {
#pragma unroll
    for (int h = 0; h < kHeld; ++h) {
      if (place(h) >= a.sample_size) break;
      const auto adv = widen(held[h].adv), clean = widen(held[h].clean), grad = widen(held[h].grad);
      Pack<A, N> result;
      limits.each(place(h), [&](int i, const Limits<A>& own) {
        const A offset = l2_offset(adv[i], clean[i], grad[i], factors.root_gain) * factors.shrink;
        result[i] = l2_pixel<Rounding<T>>(clean[i], offset, own);
      });
      store<N>(static_cast<T*>(a.out) + sample * a.sample_size + place(h), result);
    }
  }
};

// What the blocks share when a sample has several tiles.
template <class A>
struct Board {
  int64_t tiles, lead;
  unsigned* counters;   // zeros: the jobs taken, and then each sample's tiles that are summed
  Sums* sums;           // for each tile
  Factors<A>* factors;  // for each sample, once its counter has passed `tiles`

  // The block that sums a sample's last tile joins them all, in a fixed order.
  __device__ __forceinline__ void report(const PgdStep& a, int64_t tile, const Sums& own) const {
    const int64_t sample = tile / tiles;
    __shared__ bool is_last;
    if (threadIdx.x == 0) {
      sums[tile] = own;
      __threadfence();
      is_last = atomicAdd(counters + 1 + sample, 1) + 1 == tiles;
    }
    __syncthreads();
    if (!is_last) return;
    __threadfence();
    const volatile Sums* parts = sums + sample * tiles;
    double root_scale = INFINITY, gg = 0, dg = 0, dd = 0;
    for (int64_t i = threadIdx.x; i < tiles; i += kThreads)
      root_scale = fmin(root_scale, parts[i].root_scale);
    root_scale =
        block_reduce(root_scale, [](double first, double second) { return fmin(first, second); });
    for (int64_t i = threadIdx.x; i < tiles; i += kThreads) {
      const double own_scale = parts[i].root_scale,
                   root = own_scale == root_scale ? 1 : root_scale / own_scale;
      gg += parts[i].gg * (root * root) * (root * root);
      dg += parts[i].dg * (root * root);
      dd += parts[i].dd;
    }
    const Sums total{root_scale, block_sum(gg), block_sum(dg), block_sum(dd)};
    if (threadIdx.x != 0) return;
    factors[sample] = Factors<A>::of(a, sample, total);
    __threadfence();
    atomicAdd(counters + 1 + sample, 1);
  }

  __device__ __forceinline__ Factors<A> await(int64_t sample) const {
    if (threadIdx.x == 0) {
      while (static_cast<volatile unsigned*>(counters)[1 + sample] <= tiles) continue;
      __threadfence();
    }
    __syncthreads();
    const volatile Factors<A>& found = factors[sample];
    return {found.root_gain, found.shrink};
  }
};

// A sample of one tile never leaves its block's registers. Larger ones have two jobs a tile: to sum
// it and, while it is still in the cache, to write it. Blocks take the jobs in order, and the
// second kind comes after all sums of its sample, so a block only waits for others that are
// running.
template <class T, int N>
RDFML_SHARING_KERNEL(2)
l2_kernel(PgdStep a, Board<Acc<T>> board) {
  using A = Acc<T>;
  int64_t tile = blockIdx.x;
  bool sums = true, writes = true;
  if (board.tiles > 1) {
    __shared__ unsigned ticket;
    if (threadIdx.x == 0) ticket = atomicAdd(board.counters, 1);
    __syncthreads();
    const int64_t job = ticket - board.lead, paired = a.samples * board.tiles - board.lead;
    sums = job < 0 || (job < 2 * paired && job % 2 == 1);
    writes = !sums;
    tile = job < 0 ? ticket : (job < 2 * paired ? job / 2 + (sums ? board.lead : 0) : job - paired);
  }
  const Tile<T, N> own(a, tile / board.tiles, tile % board.tiles);
  Sums found{};
  if (sums) found = own.sums();
  if (!writes) return board.report(a, tile, found);
  const SampleLimits<A, N> limits(a, own.sample);
  own.write(limits, sums ? Factors<A>::of(a, own.sample, found) : board.await(own.sample));
}

template <class T, int N>
void l2(const PgdStep& a, Context& context) {
  Board<Acc<T>> board{ceil_div(a.sample_size, Tile<T, N>::kSize)};
  const int64_t tiles = a.samples * board.tiles;
  if (board.tiles == 1) return start(l2_kernel<T, N>, tiles, context, a, board);
  board.lead = lesser(tiles, board.tiles + kLead);
  board.counters = context.scratch<unsigned>(1 + a.samples);
  board.sums = context.scratch<Sums>(tiles);
  board.factors = context.scratch<Factors<Acc<T>>>(a.samples);
  check(cudaMemsetAsync(board.counters, 0, (1 + a.samples) * sizeof(unsigned),
                        static_cast<cudaStream_t>(context.stream)));
  start(l2_kernel<T, N>, 2 * tiles, context, a, board);
}

}  // namespace

template <>
void launch(const PgdStep& given, Context& context) {
  PgdStep a = given;
  if (a.samples * a.sample_size == 0) return;
  if (!a.l2 && a.uniform()) {  // The batch is then one long sample.
    a.run = a.sample_size *= a.samples;
    a.samples = 1;
  }
  dispatch_packed(a.dtype, {a.channels > kStagedChannels ? 1 : a.sample_size},
                  {a.adv, a.clean, a.grad, a.out}, [&](auto type, auto width) {
                    using T = decltype(type);
                    constexpr int N = decltype(width)::value;
                    if (a.l2) return l2<T, N>(a, context);
                    const int64_t tiles = ceil_div(a.sample_size, kThreads * N);
                    start(linf_kernel<T, N>, a.samples * tiles, context, a,
                          static_cast<unsigned>(tiles));
                  });
}

}  // namespace rdfml
