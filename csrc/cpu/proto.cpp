#include "common/proto.h"

#include "cpu/vec.h"

namespace rdfml::RDFML_ISA {
namespace {

// A tile of queries by classes is summed in registers, so each loaded vector is used several times.
// Five classes make the usual 5-way task one tile.
constexpr int kQueryTile = kRegisters == 32 ? 4 : 2, kClassTile = 5;

template <class T>
Acc<T> sum_squares(const T* row, int64_t size) {
  Vec<T> total{};
  for_each_vector<T>(size, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
    const Vec<T> v = load(row + d, n);
    total += v * v;
  });
  return sum(total);
}

template <class T>
void class_mean(const ProtoForward& a, int64_t b, int64_t k, Acc<T>* mean) {
  const int64_t supports = a.shape.supports, features = a.shape.features;
  const int64_t* labels = a.labels + b * supports;
  // Summing differences from the first member keeps the digits of values far from zero.
  const T* pivot = nullptr;
  Acc<T> size = 0;
  std::memset(mean, 0, features * sizeof(*mean));
  const auto finite_pivot = [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
    const Vec<T> v = pivot ? load(pivot + d, n) : Vec<T>{};
    return v - v == 0 ? v : Vec<T>{};
  };
  for (int64_t s = 0; s < supports; ++s) {
    if (labels[s] != k) continue;
    const T* row = a.support.row<T>(b, s);
    if (size++ == 0) pivot = row;
    for_each_vector<T>(features, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
      store(mean + d, load(mean + d, n) + (load(row + d, n) - finite_pivot(d, n)), n);
    });
  }
  const Acc<T> share = 1 / size;
  for_each_vector<T>(features, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
    store(mean + d, finite_pivot(d, n) + load(mean + d, n) * share, n);
  });
}

template <class T, bool Cosine>
void logit_tile(const ProtoForward& a, int64_t b, int64_t first_query, int64_t first_class) {
  using A = Acc<T>;
  const int64_t queries = a.shape.queries, ways = a.shape.ways, features = a.shape.features;
  // A tile that hangs over the edge repeats the last row.
  const T* query[kQueryTile];
  const A* prototype[kClassTile];
  for (int i = 0; i < kQueryTile; ++i)
    query[i] = a.query.row<T>(b, lesser(first_query + i, queries - 1));
  for (int j = 0; j < kClassTile; ++j) {
    prototype[j] =
        static_cast<A*>(a.prototypes) + (b * ways + lesser(first_class + j, ways - 1)) * features;
  }
  const int64_t next_tile = kQueryTile * a.query.row_stride;
  Vec<T> totals[kQueryTile][kClassTile] = {};
  for_each_vector<T>(features, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
    Vec<T> q[kQueryTile];
    for (int i = 0; i < kQueryTile; ++i) {
      __builtin_prefetch(query[i] + next_tile + d, 0, 2);
      q[i] = load(query[i] + d, n);
    }
    for (int j = 0; j < kClassTile; ++j) {
      const Vec<T> p = load(prototype[j] + d, n);
      for (int i = 0; i < kQueryTile; ++i)
        totals[i][j] += Cosine ? q[i] * p : (q[i] - p) * (q[i] - p);
    }
  });
  A scores[kQueryTile][kClassTile];
#pragma GCC unroll 20
  for (int t = 0; t < kQueryTile * kClassTile; ++t) {
    scores[t / kClassTile][t % kClassTile] = sum(totals[t / kClassTile][t % kClassTile]);
  }
  const A* norms = static_cast<A*>(a.inverse_norms) + (Cosine ? b * (queries + ways) : 0);
  for (int64_t q = first_query; q < lesser(queries, first_query + kQueryTile); ++q) {
    for (int64_t k = first_class; k < lesser(ways, first_class + kClassTile); ++k) {
      const A score = scores[q - first_query][k - first_class];
      static_cast<A*>(a.logits)[(b * queries + q) * ways + k] =
          Cosine ? score * norms[q] * norms[queries + k] - 1 : distance_logit(a.metric, score);
    }
  }
}

template <class T, bool Cosine>
void forward(const ProtoForward& a) {
  using A = Acc<T>;
  const int64_t queries = a.shape.queries, ways = a.shape.ways, features = a.shape.features;
  A* norms = static_cast<A*>(a.inverse_norms);
  const int64_t class_cost = ceil_div(a.shape.supports, ways) * features;
  parallel_for(a.shape.batch * ways, class_cost, [=](int64_t task) {
    const int64_t b = task / ways, k = task % ways;
    A* mean = static_cast<A*>(a.prototypes) + task * features;
    class_mean<T>(a, b, k, mean);
    if (Cosine)
      norms[b * (queries + ways) + queries + k] = inverse_norm(sum_squares(mean, features));
  });
  const int64_t tiles = ceil_div(queries, kQueryTile);
  const int64_t tile_cost = kQueryTile * features * ceil_div(ways, kClassTile);
  parallel_for(a.shape.batch * tiles, tile_cost, [=](int64_t task) {
    const int64_t b = task / tiles, first = task % tiles * kQueryTile;
    for (int64_t q = first; Cosine && q < lesser(queries, first + kQueryTile); ++q) {
      norms[b * (queries + ways) + q] = inverse_norm(sum_squares(a.query.row<T>(b, q), features));
    }
    for (int64_t k = 0; k < ways; k += kClassTile) logit_tile<T, Cosine>(a, b, first, k);
  });
}

// Writes the gradient of Count queries over a span of features, and adds theirs to the prototypes'.
template <class T, bool Cosine, int Count>
void query_gradients(const ProtoBackward& a, const PairWeights<Acc<T>>* all_weights, int64_t b,
                     int64_t first_query, int64_t first, int64_t width, Acc<T>* grad_prototypes) {
  const int64_t ways = a.shape.ways, features = a.shape.features, stride = a.query.row_stride;
  const int64_t row = b * a.shape.queries + first_query;
  const auto* prototypes = static_cast<const Acc<T>*>(a.prototypes) + b * ways * features + first;
  const auto* weights = all_weights + row * ways;
  const T* query = a.query.row<T>(b, first_query) + first;
  T* grad_query = static_cast<T*>(a.grad_query) + row * features + first;
  for_each_vector<T>(width, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
    Vec<T> q[Count], grad_q[Count] = {};
    for (int i = 0; i < Count; ++i) {
      __builtin_prefetch(query + (i + Count) * stride + d, 0, 2);
      __builtin_prefetch(grad_query + (i + Count) * features + d, 1, 2);
      q[i] = load(query + i * stride + d, n);
    }
    for (int64_t k = 0; k < ways; ++k) {
      const Vec<T> p = load(prototypes + k * features + d, n);
      Vec<T> grad_p = load(grad_prototypes + k * width + d, n);
      for (int i = 0; i < Count; ++i) {
        add_pair_gradient<Cosine>(weights[i * ways + k], q[i], p, grad_q[i], grad_p);
      }
      store(grad_prototypes + k * width + d, grad_p, n);
    }
    for (int i = 0; i < Count; ++i) store(grad_query + i * features + d, grad_q[i], n);
  });
}

// Both gradients of one task, over a span of features.
template <class T, bool Cosine>
void span_gradients(const ProtoBackward& a, const PairWeights<Acc<T>>* weights, int64_t b,
                    int64_t first, int64_t width, Acc<T>* grad_prototypes) {
  const int64_t supports = a.shape.supports, queries = a.shape.queries, ways = a.shape.ways;
  std::memset(grad_prototypes, 0, ways * width * sizeof(Acc<T>));
  int64_t q = 0;
  for (; q + 4 <= queries; q += 4) {
    query_gradients<T, Cosine, 4>(a, weights, b, q, first, width, grad_prototypes);
  }
  for (; q < queries; ++q) {
    query_gradients<T, Cosine, 1>(a, weights, b, q, first, width, grad_prototypes);
  }
  const int64_t* labels = a.labels + b * supports;
  for (int64_t k = 0; k < ways; ++k) {
    const Acc<T> share = Acc<T>{1} / class_size(labels, supports, k);
    for (int64_t s = 0; s < supports; ++s) {
      if (labels[s] != k) continue;
      T* out = static_cast<T*>(a.grad_support) + (b * supports + s) * a.shape.features + first;
      for_each_vector<T>(width, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
        store(out + d, load(grad_prototypes + k * width + d, n) * share, n);
      });
    }
  }
}

template <class T, bool Cosine>
void backward(const ProtoBackward& a, Context& context) {
  using A = Acc<T>;
  const int64_t batch = a.shape.batch, supports = a.shape.supports, queries = a.shape.queries;
  const int64_t ways = a.shape.ways, features = a.shape.features;
  auto* weights = context.scratch<PairWeights<A>>(batch * queries * ways);
  parallel_for(batch, 8 * queries * ways, [=](int64_t b) {
    for (int64_t q = 0; q < queries; ++q) {
      for (int64_t k = 0; k < ways; ++k)
        weights[(b * queries + q) * ways + k] = pair_weights<A>(a, b, q, k);
    }
  });
  // A job owns a span of features of one task, so no two threads add to one prototype. Spans are
  // short enough for the prototypes and their gradients to stay in L1.
  const int64_t span = lesser(features, greater(64, 4096 / ways / 64 * 64));
  const int64_t spans = ceil_div(features, span);
  const Partition jobs(batch * spans, 1);
  const int64_t cost = jobs.step * span * (queries + supports) * ceil_div(ways, kClassTile);
  A* buffers = context.scratch<A>(jobs.parts * ways * span);
  parallel_for(jobs.parts, cost, [=](int64_t part) {
    for (int64_t job = jobs.begin(part); job < jobs.end(part); ++job) {
      const int64_t first = job % spans * span, width = lesser(span, features - first);
      span_gradients<T, Cosine>(a, weights, job / spans, first, width,
                                buffers + part * ways * span);
    }
  });
}

}  // namespace

template <>
void run(const ProtoForward& a, Context&) {
  dispatch(a.dtype, [&](auto type) {
    using T = decltype(type);
    a.metric == Metric::Cosine ? forward<T, true>(a) : forward<T, false>(a);
  });
}

template <>
void run(const ProtoBackward& a, Context& context) {
  dispatch(a.dtype, [&](auto type) {
    using T = decltype(type);
    a.metric == Metric::Cosine ? backward<T, true>(a, context) : backward<T, false>(a, context);
  });
}

}  // namespace rdfml::RDFML_ISA
