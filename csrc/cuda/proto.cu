#include "common/proto.h"
#include "cuda/runtime.cuh"

namespace rdfml {
namespace {

// A query is read once for this many classes, which makes the usual 5-way task one pass.
constexpr int kClassTile = 5;

// From this many queries on, a card is full even if each warp takes several.
constexpr int64_t kManyQueries = 8192;

// `parts` warps a class. The cosine needs a whole prototype's norm, and so one block a class.
template <class T, int N>
RDFML_KERNEL class_mean_kernel(ProtoForward a, int64_t parts) {
  using A = Acc<T>;
  const ProtoShape shape = a.shape;
  const int64_t own = thread_in_grid() / (parts * kWarp),
                first = thread_in_grid() % (parts * kWarp);
  if (own >= shape.batch * shape.ways) return;
  const int64_t b = own / shape.ways, k = own % shape.ways;
  const Membership members = a.members;
  A squares = 0, size = 0;
  for (int64_t d = first * N; d < shape.features; d += parts * kWarp * N) {
    // Summing differences from the first member keeps the digits of values far from zero.
    Pack<A, N> pivot{}, mean{};
    bool is_first = true;
    size = 0;
    for (int64_t s = 0; s < shape.supports; ++s) {
      if (members.shares ? !members.present(b, s) : members.label(b, s) != k) continue;
      const A weight = members.shares ? members.share<A>(b, s, k, shape.ways) : 1;
      const auto row = load<N>(a.support.row<T>(b, s) + d);
      for (int i = 0; i < N; ++i) {
        if (is_first && row[i] - row[i] == 0) pivot[i] = row[i];
        mean[i] += weight * (row[i] - pivot[i]);
      }
      size += weight;
      is_first = false;
    }
    const A share = inverse_size(a, size);
    for (int i = 0; i < N; ++i) {
      mean[i] = pivot[i] + mean[i] * share;
      squares += mean[i] * mean[i];
    }
    store<N>(static_cast<A*>(a.prototypes) + own * shape.features + d, mean);
  }
  if (first == 0) a.scales_of<A>(b).sizes[k] = size;
  if (a.metric != Metric::Cosine) return;
  const A norm = inverse_norm(static_cast<A>(block_sum<double>(squares)));
  if (threadIdx.x == 0) a.scales_of<A>(b).of_prototypes[k] = norm;
}

// A warp takes `Queries` queries of one task, which share each load of a prototype.
template <class T, int N, bool Product, int Queries>
RDFML_SHARING_KERNEL(2)
logits_kernel(ProtoForward a) {
  using A = Acc<T>;
  const ProtoShape shape = a.shape;
  const int64_t warp = thread_in_grid() / kWarp, groups = ceil_div(shape.queries, Queries);
  const int64_t b = warp / groups, top = warp % groups * Queries, lane = threadIdx.x % kWarp;
  if (b >= shape.batch) return;
  const A* prototypes = static_cast<const A*>(a.prototypes) + b * shape.ways * shape.features;
  const Scales<A> scales = a.scales_of<A>(b);
  // Tiles that hang over an edge repeat the last query, or the last class.
  const T* queries[Queries];
  for (int q = 0; q < Queries; ++q)
    queries[q] = a.query.row<T>(b, lesser(top + q, shape.queries - 1));
  for (int64_t first = 0; first < shape.ways; first += kClassTile) {
    A totals[Queries][kClassTile] = {}, squares[Queries] = {};
    const auto get = [&](int64_t d) {
      Pack<Raw<T, N>, Queries> raw;
      for (int q = 0; q < Queries; ++q) raw[q] = fetch<N>(queries[q] + d);
      return raw;
    };
    each_ahead<Queries == 1 ? kAhead<N> : 1>(
        lane * N, kWarp * N, shape.features, get, [&](int64_t d, const auto& raw) {
#pragma unroll
          for (int j = 0; j < kClassTile; ++j) {
            const auto p =
                load<N>(prototypes + lesser(first + j, shape.ways - 1) * shape.features + d);
#pragma unroll
            for (int q = 0; q < Queries; ++q) {
              const auto query = widen(raw[q]);
              for (int i = 0; i < N; ++i) {
                totals[q][j] += Product ? query[i] * p[i] : (query[i] - p[i]) * (query[i] - p[i]);
                if (Product && j == 0) squares[q] += query[i] * query[i];
              }
            }
          }
        });
    // Each pair of a query and a class then goes to a lane of its own.
    A score = 0, of_query = 0;
#pragma unroll
    for (int q = 0; q < Queries; ++q) {
      const A length = Product ? warp_sum(squares[q]) : 0;
      of_query = lane / kClassTile == q ? length : of_query;
#pragma unroll
      for (int j = 0; j < kClassTile; ++j) {
        const A total = warp_sum(totals[q][j]);
        score = lane == q * kClassTile + j ? total : score;
      }
    }
    const int64_t q = top + lane / kClassTile, k = first + lane % kClassTile;
    if (lane >= Queries * kClassTile || q >= shape.queries || k >= shape.ways) continue;
    const A norm = a.metric == Metric::Cosine ? inverse_norm(of_query) : 0;
    if (a.metric == Metric::Cosine && k == 0) scales.of_queries[q] = norm;
    static_cast<A*>(a.logits)[(b * shape.queries + q) * shape.ways + k] =
        logit_of(a, score, scales, norm, k);
  }
}

// Row `own` of task `b`, and the feature `d`, of a thread that has one pack of a (B, rows, D)
// array.
struct Place {
  int64_t b, own, d;

  __device__ __forceinline__ Place(int64_t element, int64_t rows, int64_t features)
      : b(element / features / rows), own(element / features % rows), d(element % features) {}
};

// For tasks of more than one tile of classes.
template <class T, int N, bool Product>
RDFML_KERNEL grad_query_kernel(ProtoBackward a) {
  using A = Acc<T>;
  const ProtoShape shape = a.shape;
  const Place at(thread_in_grid() * N, shape.queries, shape.features);
  if (at.b >= shape.batch) return;
  const auto query = load<N>(a.query.row<T>(at.b, at.own) + at.d);
  Pack<A, N> grad{}, unused{};
  for (int64_t k = 0; k < shape.ways; ++k) {
    const auto p = load<N>(static_cast<const A*>(a.prototypes) +
                           (at.b * shape.ways + k) * shape.features + at.d);
    const auto weights = pair_weights<A>(a, at.b, at.own, k);
    for (int i = 0; i < N; ++i)
      add_pair_gradient<Product>(weights, query[i], p[i], grad[i], unused[i]);
  }
  store<N>(static_cast<T*>(a.grad_query) + thread_in_grid() * N, grad);
}

// A block is one warp, which takes a tile of classes and `across` packs of features through all of
// a task's queries. If that tile is all the classes, it writes the queries' gradients on the way.
// It hands the prototypes' gradients to their members or, under soft labels, to `grad_sums`.
template <class T, int N, bool Product>
__global__ void __launch_bounds__(kWarp, 12)
    pair_gradients_kernel(ProtoBackward a, int across, Acc<T>* grad_sums) {
  using A = Acc<T>;
  const ProtoShape shape = a.shape;
  const int64_t strips = ceil_div(shape.features, across * N),
                tiles = ceil_div(shape.ways, kClassTile);
  const int64_t b = blockIdx.x / strips / tiles, first = blockIdx.x / strips % tiles * kClassTile;
  const int64_t d = (blockIdx.x % strips * across + threadIdx.x % across) * N;
  const int own_row = threadIdx.x / across, rows = kWarp / across,
            classes = lesser(kClassTile, shape.ways - first);
  const bool active = d < shape.features;
  Pack<A, N> prototypes[kClassTile] = {}, grads[kClassTile] = {};
  const int64_t in_prototypes = (b * shape.ways + first) * shape.features + d;
#pragma unroll
  for (int j = 0; j < kClassTile; ++j) {
    if (active && j < classes)
      prototypes[j] =
          load<N>(static_cast<const A*>(a.prototypes) + in_prototypes + j * shape.features);
  }
  constexpr int kStaged = 96;
  __shared__ PairWeights<A> weights[kStaged][kClassTile];
  for (int64_t top = 0; top < shape.queries; top += kStaged) {
    const int count = lesser(kStaged, shape.queries - top);
    __syncthreads();
    for (int pair = threadIdx.x; pair < count * kClassTile; pair += kWarp) {
      const int q = pair / kClassTile, j = pair % kClassTile;
      if (j < classes) weights[q][j] = pair_weights<A>(a, b, top + q, first + j);
    }
    __syncthreads();
    const auto get = [&](int64_t q) { return fetch<N>(a.query.row<T>(b, top + q) + d); };
    each_ahead<kAhead<N>>(own_row, rows, active ? count : 0, get, [&](int64_t q, const auto& raw) {
      const auto query = widen(raw);
      Pack<A, N> grad{};
#pragma unroll
      for (int j = 0; j < kClassTile; ++j) {
        if (j >= classes) break;
        const PairWeights<A> own = weights[q][j];
        for (int i = 0; i < N; ++i)
          add_pair_gradient<Product>(own, query[i], prototypes[j][i], grad[i], grads[j][i]);
      }
      if (tiles == 1)
        store<N>(static_cast<T*>(a.grad_query) + (b * shape.queries + top + q) * shape.features + d,
                 grad);
    });
  }
  for (int gap = across; gap < kWarp; gap *= 2) {
#pragma unroll
    for (auto& grad : grads) {
      for (int i = 0; i < N; ++i) grad[i] += __shfl_xor_sync(0xffffffff, grad[i], gap);
    }
  }
  if (!active) return;
#pragma unroll
  for (int j = 0; j < kClassTile; ++j) {
    if (j >= classes) break;
    const A share = inverse_size(a, a.scales_of<A>(b).sizes[first + j]);
    for (int i = 0; i < N; ++i) grads[j][i] *= share;
    if (grad_sums && own_row == 0)
      store<N>(grad_sums + in_prototypes + j * shape.features, grads[j]);
  }
  const auto label_of = [&](int64_t s) { return a.members.label(b, s); };
  each_ahead<kAhead<N>>(
      own_row, rows, grad_sums ? 0 : shape.supports, label_of, [&](int64_t s, int64_t label) {
        const bool unlabelled = label < 0 || label >= shape.ways;
        if (unlabelled ? first != 0 : label < first || label >= first + classes) return;
        Pack<A, N> grad{};
#pragma unroll
        for (int j = 0; j < kClassTile; ++j) {
          if (!unlabelled && label == first + j) grad = grads[j];
        }
        store<N>(static_cast<T*>(a.grad_support) + (b * shape.supports + s) * shape.features + d,
                 grad);
      });
}

// A warp a support row: its gradient and its soft label's, from those of the classes' sums.
template <class T, int N>
RDFML_KERNEL grad_soft_kernel(ProtoBackward a, const Acc<T>* grad_sums) {
  using A = Acc<T>;
  const ProtoShape shape = a.shape;
  const int64_t row = thread_in_grid() / kWarp, lane = threadIdx.x % kWarp;
  if (row >= shape.batch * shape.supports) return;
  const int64_t b = row / shape.supports, s = row % shape.supports;
  const bool present = a.members.present(b, s);
  for (int64_t d = lane * N; d < shape.features; d += kWarp * N) {
    Pack<A, N> grad{};
    for (int64_t k = 0; present && k < shape.ways; ++k) {
      const A share = a.members.share<A>(b, s, k, shape.ways);
      const auto of_sum = load<N>(grad_sums + (b * shape.ways + k) * shape.features + d);
      for (int i = 0; i < N; ++i) grad[i] += share * of_sum[i];
    }
    store<N>(static_cast<T*>(a.grad_support) + row * shape.features + d, grad);
  }
  for (int64_t k = 0; k < shape.ways; ++k) {
    A total = 0;
    for (int64_t d = lane * N; present && d < shape.features; d += kWarp * N) {
      const int64_t at = (b * shape.ways + k) * shape.features + d;
      const auto own = load<N>(a.support.row<T>(b, s) + d), of_sum = load<N>(grad_sums + at);
      const auto mean = load<N>(static_cast<const A*>(a.prototypes) + at);
      for (int i = 0; i < N; ++i) total += of_sum[i] * (own[i] - mean[i]);
    }
    total = warp_sum(total);
    if (lane == 0) static_cast<A*>(a.grad_shares)[row * shape.ways + k] = total;
  }
}

}  // namespace

template <>
void launch(const ProtoForward& a, Context& context) {
  const int64_t classes = a.shape.batch * a.shape.ways;
  dispatch_packed(
      a.dtype,
      {a.shape.features, a.support.batch_stride, a.support.row_stride, a.query.batch_stride,
       a.query.row_stride},
      {a.support.data, a.query.data, a.prototypes}, [&](auto type, auto width) {
        using T = decltype(type);
        constexpr int N = decltype(width)::value;
        const bool cosine = a.metric == Metric::Cosine;
        const int64_t parts = cosine ? kWarps : ceil_div(a.shape.features, kWarp * N);
        start(class_mean_kernel<T, N>, cosine ? Grid(classes) : Grid::of_warps(classes * parts),
              context, a, parts);
        const auto logits = [&]<int Queries>() {
          start(is_product(a.metric) ? logits_kernel<T, N, true, Queries>
                                     : logits_kernel<T, N, false, Queries>,
                Grid::of_warps(a.shape.batch * ceil_div(a.shape.queries, Queries)), context, a);
        };
        if constexpr (N >= 4) {
          if (a.shape.batch * a.shape.queries >= kManyQueries)
            return logits.template operator()<3>();
        }
        logits.template operator()<1>();
      });
}

template <>
void launch(const ProtoBackward& a, Context& context) {
  dispatch_packed(
      a.dtype,
      {a.shape.features, a.support.batch_stride, a.support.row_stride, a.query.batch_stride,
       a.query.row_stride},
      {a.support.data, a.query.data, a.prototypes, a.grad_support, a.grad_query},
      [&](auto type, auto width) {
        using T = decltype(type);
        constexpr int N = decltype(width)::value;
        const bool product = is_product(a.metric);
        const int64_t packs = a.shape.batch * a.shape.features / N;
        Acc<T>* grad_sums =
            a.members.shares ? context.scratch<Acc<T>>(packs * a.shape.ways * N) : nullptr;
        const int64_t tiles = ceil_div(a.shape.ways, kClassTile);
        if (tiles > 1) {
          start(product ? grad_query_kernel<T, N, true> : grad_query_kernel<T, N, false>,
                Grid::of_warps(ceil_div(packs * a.shape.queries, kWarp)), context, a);
        }
        const int across = a.shape.batch * a.shape.queries >= kManyQueries ? 16 : 4;
        start(product ? pair_gradients_kernel<T, N, true> : pair_gradients_kernel<T, N, false>,
              Grid(a.shape.batch * tiles * ceil_div(a.shape.features, across * N), kWarp), context,
              a, across, grad_sums);
        if (grad_sums)
          start(grad_soft_kernel<T, N>, Grid::of_warps(a.shape.batch * a.shape.supports), context,
                a, grad_sums);
      });
}

}  // namespace rdfml
