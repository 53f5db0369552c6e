#include "common/proto.h"
#include "cuda/runtime.cuh"

namespace rdfml {
namespace {

// A query is read once for this many classes, which makes the usual 5-way task one pass.
constexpr int kClassTile = 5;

// Lanes that lie side by side along the features, where the others of a warp share out the rows.
constexpr int kAcross = 4, kDown = kWarp / kAcross;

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
  const A norm = inverse_norm(static_cast<A>(block_sum(squares)));
  if (threadIdx.x == 0) a.scales_of<A>(b).of_prototypes[k] = norm;
}

// A warp a query.
template <class T, int N, bool Product>
RDFML_KERNEL logits_kernel(ProtoForward a) {
  using A = Acc<T>;
  const ProtoShape shape = a.shape;
  const int64_t row = thread_in_grid() / kWarp, lane = threadIdx.x % kWarp;
  if (row >= shape.batch * shape.queries) return;
  const int64_t b = row / shape.queries, q = row % shape.queries;
  const A* prototypes = static_cast<const A*>(a.prototypes) + b * shape.ways * shape.features;
  const Scales<A> scales = a.scales_of<A>(b);
  for (int64_t first = 0; first < shape.ways; first += kClassTile) {
    A totals[kClassTile] = {}, squares = 0;
    for (int64_t d = lane * N; d < shape.features; d += kWarp * N) {
      const auto query = load<N>(a.query.row<T>(b, q) + d);
      for (int i = 0; i < N; ++i) squares += query[i] * query[i];
#pragma unroll
      for (int j = 0; j < kClassTile;
           ++j) {  // A tile that hangs over the edge repeats the last class.
        const auto p = load<N>(prototypes + lesser(first + j, shape.ways - 1) * shape.features + d);
        for (int i = 0; i < N; ++i)
          totals[j] += Product ? query[i] * p[i] : (query[i] - p[i]) * (query[i] - p[i]);
      }
    }
    const A norm = Product ? inverse_norm(warp_sum(squares)) : 0;
    if (a.metric == Metric::Cosine && lane == 0) scales.of_queries[q] = norm;
#pragma unroll
    for (int j = 0; j < kClassTile; ++j) {
      const A score = warp_sum(totals[j]);
      if (lane != 0 || first + j >= shape.ways) continue;
      static_cast<A*>(a.logits)[row * shape.ways + first + j] =
          logit_of(a, score, scales, norm, first + j);
    }
  }
}

// Row `own` of task `b`, and the feature `d`, of a thread that has one pack of a (B, rows, D)
// array.
struct Place {
  int64_t b, own, d;

  __device__ __forceinline__ Place(int64_t element, int64_t rows, int64_t features)
      : b(element / features / rows), own(element / features % rows), d(element % features) {}
};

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

// A warp sums some features of a prototype's gradient over all queries, and hands them to the
// class's members. Under soft labels it leaves that to the next kernel, by way of `grad_sums`.
template <class T, int N, bool Product>
RDFML_KERNEL grad_support_kernel(ProtoBackward a, Acc<T>* grad_sums) {
  using A = Acc<T>;
  const ProtoShape shape = a.shape;
  const int64_t lane = threadIdx.x % kWarp, share_of_rows = lane / kAcross;
  const int64_t element = (thread_in_grid() / kWarp * kAcross + lane % kAcross) * N;
  const Place at(element, shape.ways, shape.features);
  const bool active = at.b < shape.batch;
  Pack<A, N> grad{}, unused{};
  if (active) {
    const auto p = load<N>(static_cast<const A*>(a.prototypes) + element);
    for (int64_t q = share_of_rows; q < shape.queries; q += kDown) {
      const auto query = load<N>(a.query.row<T>(at.b, q) + at.d);
      const auto weights = pair_weights<A>(a, at.b, q, at.own);
      for (int i = 0; i < N; ++i)
        add_pair_gradient<Product>(weights, query[i], p[i], unused[i], grad[i]);
    }
  }
  for (int i = 0; i < N; ++i) grad[i] = warp_sum(grad[i], kAcross);
  if (!active) return;
  const A share = inverse_size(a, a.scales_of<A>(at.b).sizes[at.own]);
  for (int i = 0; i < N; ++i) grad[i] *= share;
  if (grad_sums && share_of_rows == 0) store<N>(grad_sums + element, grad);
  for (int64_t s = share_of_rows; !grad_sums && s < shape.supports; s += kDown) {
    const int64_t label = a.members.label(at.b, s);
    T* out = static_cast<T*>(a.grad_support) + (at.b * shape.supports + s) * shape.features + at.d;
    if (label == at.own) store<N>(out, grad);
    if (at.own == 0 && (label < 0 || label >= shape.ways)) store<N>(out, Pack<A, N>{});
  }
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
        start(is_product(a.metric) ? logits_kernel<T, N, true> : logits_kernel<T, N, false>,
              Grid::of_warps(a.shape.batch * a.shape.queries), context, a);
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
        start(product ? grad_query_kernel<T, N, true> : grad_query_kernel<T, N, false>,
              Grid::of_warps(ceil_div(packs * a.shape.queries, kWarp)), context, a);
        start(product ? grad_support_kernel<T, N, true> : grad_support_kernel<T, N, false>,
              Grid::of_warps(ceil_div(packs * a.shape.ways, kAcross)), context, a, grad_sums);
        if (grad_sums)
          start(grad_soft_kernel<T, N>, Grid::of_warps(a.shape.batch * a.shape.supports), context,
                a, grad_sums);
      });
}

}  // namespace rdfml
