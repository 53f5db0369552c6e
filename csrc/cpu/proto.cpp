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

// Summing differences from one of the rows keeps the digits of values far from zero.
template <class T>
RDFML_INLINE Vec<T> finite_pivot(const T* row, int64_t d, int64_t n) {
  const Vec<T> v = row ? load(row + d, n) : Vec<T>{};
  return v - v == 0 ? v : Vec<T>{};
}

// Returns the size of the class.
template <class T>
Acc<T> class_mean(const ProtoForward& a, int64_t b, int64_t k, Acc<T>* mean) {
  const int64_t supports = a.shape.supports, features = a.shape.features;
  const T* pivot = nullptr;
  Acc<T> size = 0;
  std::memset(mean, 0, features * sizeof(*mean));
  for (int64_t s = 0; s < supports; ++s) {
    if (a.members.label(b, s) != k) continue;
    const T* row = a.support.row<T>(b, s);
    if (size++ == 0) pivot = row;
    const T* in_next_task = a.support.row<T>(lesser(b + 1, a.shape.batch - 1), s);
    for_each_vector<T>(features, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
      __builtin_prefetch(in_next_task + d, 0, 2);
      store(mean + d, load(mean + d, n) + (load(row + d, n) - finite_pivot(pivot, d, n)), n);
    });
  }
  const Acc<T> share = inverse_size(a, size);
  for_each_vector<T>(features, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
    store(mean + d, finite_pivot(pivot, d, n) + load(mean + d, n) * share, n);
  });
  return size;
}

// The means and sizes of a tile of classes under soft labels, from one read of the support.
template <class T>
void soft_means(const ProtoForward& a, int64_t b, int64_t first_class) {
  using A = Acc<T>;
  const int64_t supports = a.shape.supports, ways = a.shape.ways, features = a.shape.features;
  const Membership members = a.members;
  const Rows support = a.support;
  int64_t classes[kClassTile];  // A tile that hangs over the edge repeats the last class.
  A sizes[kClassTile] = {}, inverse[kClassTile];
  const T* pivot = nullptr;
  for (int j = 0; j < kClassTile; ++j) {
    classes[j] = lesser(first_class + j, ways - 1);
    for (int64_t s = 0; s < supports; ++s) {
      if (!members.present(b, s)) continue;
      sizes[j] += members.share<A>(b, s, classes[j], ways);
      pivot = support.row<T>(b, s);
    }
    a.scales_of<A>(b).sizes[classes[j]] = sizes[j];
    inverse[j] = inverse_size(a, sizes[j]);
  }
  A* means = static_cast<A*>(a.prototypes) + b * ways * features;
  for_each_vector<T>(features, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
    const Vec<T> origin = finite_pivot(pivot, d, n);
    Vec<T> totals[kClassTile] = {};
    for (int64_t s = 0; s < supports; ++s) {
      if (!members.present(b, s)) continue;
      __builtin_prefetch(support.row<T>(b, s) + d + 64, 0, 2);
      const Vec<T> offset = load(support.row<T>(b, s) + d, n) - origin;
      for (int j = 0; j < kClassTile; ++j)
        totals[j] += members.share<A>(b, s, classes[j], ways) * offset;
    }
    for (int j = 0; j < kClassTile; ++j)
      store(means + classes[j] * features + d, origin + totals[j] * inverse[j], n);
  });
}

template <class T, bool Product>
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
        totals[i][j] += Product ? q[i] * p : (q[i] - p) * (q[i] - p);
    }
  });
  A scores[kQueryTile][kClassTile];
#pragma GCC unroll 20
  for (int t = 0; t < kQueryTile * kClassTile; ++t) {
    scores[t / kClassTile][t % kClassTile] = sum(totals[t / kClassTile][t % kClassTile]);
  }
  const Scales<A> scales = a.scales_of<A>(b);
  for (int64_t q = first_query; q < lesser(queries, first_query + kQueryTile); ++q) {
    const A of_query = a.metric == Metric::Cosine ? scales.of_queries[q] : 0;
    for (int64_t k = first_class; k < lesser(ways, first_class + kClassTile); ++k) {
      static_cast<A*>(a.logits)[(b * queries + q) * ways + k] =
          logit_of(a, scores[q - first_query][k - first_class], scales, of_query, k);
    }
  }
}

template <class T, bool Product>
void forward(const ProtoForward& a) {
  using A = Acc<T>;
  const int64_t queries = a.shape.queries, ways = a.shape.ways, features = a.shape.features;
  const bool cosine = a.metric == Metric::Cosine, soft = a.members.shares;
  const int64_t at_once = soft ? kClassTile : 1, groups = ceil_div(ways, at_once);
  const int64_t group_cost = ceil_div(a.shape.supports, soft ? 1 : ways) * features;
  parallel_for(a.shape.batch * groups, group_cost, [=](int64_t task) {
    const int64_t b = task / groups, first = task % groups * at_once;
    A* means = static_cast<A*>(a.prototypes) + b * ways * features;
    if (soft) {
      soft_means<T>(a, b, first);
    } else {
      a.scales_of<A>(b).sizes[first] = class_mean<T>(a, b, first, means + first * features);
    }
    for (int64_t k = first; cosine && k < lesser(ways, first + at_once); ++k) {
      a.scales_of<A>(b).of_prototypes[k] =
          inverse_norm(sum_squares(means + k * features, features));
    }
  });
  const int64_t tiles = ceil_div(queries, kQueryTile);
  const int64_t tile_cost = kQueryTile * features * ceil_div(ways, kClassTile);
  parallel_for(a.shape.batch * tiles, tile_cost, [=](int64_t task) {
    const int64_t b = task / tiles, first = task % tiles * kQueryTile;
    for (int64_t q = first; cosine && q < lesser(queries, first + kQueryTile); ++q) {
      a.scales_of<A>(b).of_queries[q] = inverse_norm(sum_squares(a.query.row<T>(b, q), features));
    }
    for (int64_t k = 0; k < ways; k += kClassTile) logit_tile<T, Product>(a, b, first, k);
  });
}

// Writes the gradient of Count queries over a span of features, and adds theirs to the prototypes'.
template <class T, bool Product, int Count>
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
        add_pair_gradient<Product>(weights[i * ways + k], q[i], p, grad_q[i], grad_p);
      }
      store(grad_prototypes + k * width + d, grad_p, n);
    }
    for (int i = 0; i < Count; ++i) store(grad_query + i * features + d, grad_q[i], n);
  });
}

// Both gradients of one task, over a span of features. Under soft labels, `grad_sums` gets what
// the support's follow from.
template <class T, bool Product>
void span_gradients(const ProtoBackward& a, const PairWeights<Acc<T>>* weights, int64_t b,
                    int64_t first, int64_t width, Acc<T>* grad_prototypes, Acc<T>* grad_sums) {
  const int64_t supports = a.shape.supports, queries = a.shape.queries, ways = a.shape.ways;
  std::memset(grad_prototypes, 0, ways * width * sizeof(Acc<T>));
  int64_t q = 0;
  for (; q + 4 <= queries; q += 4) {
    query_gradients<T, Product, 4>(a, weights, b, q, first, width, grad_prototypes);
  }
  for (; q < queries; ++q) {
    query_gradients<T, Product, 1>(a, weights, b, q, first, width, grad_prototypes);
  }
  // From here on they are the gradients of each class's sum, which its members take a share of.
  for (int64_t k = 0; k < ways; ++k) {
    const Acc<T> share = inverse_size(a, a.scales_of<Acc<T>>(b).sizes[k]);
    Acc<T>* own = grad_prototypes + k * width;
    Acc<T>* out = grad_sums ? grad_sums + (b * ways + k) * a.shape.features + first : own;
    for_each_vector<T>(width, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
      store(out + d, load(own + d, n) * share, n);
    });
  }
  for (int64_t s = 0; !grad_sums && s < supports; ++s) {
    const int64_t k = a.members.label(b, s);
    const Acc<T>* own = k >= 0 && k < ways ? grad_prototypes + k * width : nullptr;
    T* out = static_cast<T*>(a.grad_support) + (b * supports + s) * a.shape.features + first;
    for_each_vector<T>(width, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
      store(out + d, own ? load(own + d, n) : Vec<T>{}, n);
    });
  }
}

// The gradients of one support row and of its soft label, from those of the classes' sums.
template <class T>
void soft_gradients(const ProtoBackward& a, int64_t b, int64_t s, const Acc<T>* grad_sums,
                    Acc<T>* buffer) {
  using A = Acc<T>;
  const int64_t ways = a.shape.ways, features = a.shape.features, row = b * a.shape.supports + s;
  T* grad_row = static_cast<T*>(a.grad_support) + row * features;
  A* grad_shares = static_cast<A*>(a.grad_shares) + row * ways;
  if (!a.members.present(b, s)) {
    for (int64_t d = 0; d < features; ++d) grad_row[d] = 0;
    for (int64_t k = 0; k < ways; ++k) grad_shares[k] = 0;
    return;
  }
  const T* x = a.support.row<T>(b, s);
  const A* means = static_cast<const A*>(a.prototypes);
  for (int64_t first = 0; first < ways; first += kClassTile) {
    int64_t starts[kClassTile];
    A shares[kClassTile];
    for (int j = 0; j < kClassTile; ++j) {
      starts[j] = (b * ways + lesser(first + j, ways - 1)) * features;
      shares[j] = first + j < ways ? a.members.share<A>(b, s, first + j, ways) : 0;
    }
    const bool is_last = first + kClassTile >= ways;
    Vec<T> totals[kClassTile] = {};
    for_each_vector<T>(features, [&](int64_t d, int64_t n) RDFML_INLINE_LAMBDA {
      const Vec<T> own = load(x + d, n);
      Vec<T> grad = first ? load(buffer + d, n) : Vec<T>{};
      for (int j = 0; j < kClassTile; ++j) {
        const Vec<T> of_sum = load(grad_sums + starts[j] + d, n);
        grad += shares[j] * of_sum;
        totals[j] += of_sum * (own - load(means + starts[j] + d, n));
      }
      is_last ? store(grad_row + d, grad, n) : store(buffer + d, grad, n);
    });
    for (int j = 0; j < kClassTile; ++j) {
      if (first + j < ways) grad_shares[first + j] = sum(totals[j]);
    }
  }
}

template <class T, bool Product>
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
  A* grad_sums = a.members.shares ? context.scratch<A>(batch * ways * features) : nullptr;
  parallel_for(jobs.parts, cost, [=](int64_t part) {
    for (int64_t job = jobs.begin(part); job < jobs.end(part); ++job) {
      const int64_t first = job % spans * span, width = lesser(span, features - first);
      span_gradients<T, Product>(a, weights, job / spans, first, width,
                                 buffers + part * ways * span, grad_sums);
    }
  });
  if (!grad_sums) return;
  const Partition rows(batch * supports, 1);
  A* row_buffers = context.scratch<A>(rows.parts * features);
  parallel_for(rows.parts, rows.step * features * ceil_div(ways, kClassTile), [=](int64_t part) {
    for (int64_t row = rows.begin(part); row < rows.end(part); ++row)
      soft_gradients<T>(a, row / supports, row % supports, grad_sums,
                        row_buffers + part * features);
  });
}

}  // namespace

template <>
void run(const ProtoForward& a, Context&) {
  dispatch(a.dtype, [&](auto type) {
    using T = decltype(type);
    is_product(a.metric) ? forward<T, true>(a) : forward<T, false>(a);
  });
}

template <>
void run(const ProtoBackward& a, Context& context) {
  dispatch(a.dtype, [&](auto type) {
    using T = decltype(type);
    is_product(a.metric) ? backward<T, true>(a, context) : backward<T, false>(a, context);
  });
}

}  // namespace rdfml::RDFML_ISA
