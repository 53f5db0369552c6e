// Logits from the distance between each query and each class mean.
#pragma once

#include "common/core.h"

namespace rdfml {

enum class Metric { SquaredEuclidean, Euclidean, Cosine, Dot };

// Whether the metric multiplies its vectors. The others subtract them.
RDFML_INLINE bool is_product(Metric metric) {
  return metric == Metric::Cosine || metric == Metric::Dot;
}

// (B, rows, D) with unit stride along D, so that slices of one embedding need no copy.
struct Rows {
  const void* data;
  int64_t batch_stride, row_stride;

  template <class T>
  RDFML_INLINE const T* row(int64_t b, int64_t r) const {
    return static_cast<const T*>(data) + b * batch_stride + r * row_stride;
  }
};

struct ProtoShape {
  int64_t batch, supports, queries, ways, features;
};

// Which support rows belong to which class. Strides between tasks are zero for what they share.
struct Membership {
  const int64_t* labels;  // (B, S); only ever compared, never used as an index
  const void* shares;     // Acc (B, S, K): soft labels, in place of `labels`
  const bool* mask;       // (B, S), or null: false for padding, of which nothing is read
  int64_t label_stride, mask_stride;

  RDFML_INLINE bool present(int64_t b, int64_t s) const {
    return !mask || mask[b * mask_stride + s];
  }
  RDFML_INLINE int64_t label(int64_t b, int64_t s) const {
    return present(b, s) ? labels[b * label_stride + s] : -1;
  }
  template <class A>
  RDFML_INLINE A share(int64_t b, int64_t s, int64_t k, int64_t ways) const {
    return static_cast<const A*>(shares)[b * label_stride + s * ways + k];
  }
};

RDFML_INLINE int64_t scales_per_task(const ProtoShape& shape, Metric metric) {
  return shape.ways + (metric == Metric::Cosine ? shape.ways + shape.queries : 0);
}

// One task's part of `scales`.
template <class A>
struct Scales {
  A* sizes;                       // (K): the members of each class, or the sum of their shares
  A *of_prototypes, *of_queries;  // (K) and (Q): inverse norms, for the cosine alone
};

struct ProtoForward {
  DType dtype;
  Metric metric;
  ProtoShape shape;
  Rows support, query;
  Membership members;
  void* logits;      // Acc (B, Q, K)
  void* prototypes;  // Acc (B, K, D)
  void* scales;      // Acc (B, scales_per_task)

  template <class A>
  RDFML_INLINE Scales<A> scales_of(int64_t b) const {
    A* first = static_cast<A*>(scales) + b * scales_per_task(shape, metric);
    return {first, first + shape.ways, first + 2 * shape.ways};
  }
  // Under a mask, a class of size zero is padding too.
  template <class A>
  RDFML_INLINE bool is_padding(A size) const {
    return members.mask && size == 0;
  }
};

// The arrays of the forward pass are only read.
struct ProtoBackward : ProtoForward {
  const void* grad_logits;
  void *grad_support, *grad_query;
  void* grad_shares;  // Acc (B, S, K), for soft labels alone
};

template <class A>
RDFML_INLINE A inverse_norm(A sum_squares) {
  return sum_squares == 0 ? 0 : static_cast<A>(1 / sqrt(static_cast<double>(sum_squares)));
}

// From the dot product of a query and prototype k, or their squared distance.
template <class A>
RDFML_INLINE A logit_of(const ProtoForward& a, A score, const Scales<A>& scales, A of_query,
                        int64_t k) {
  if (a.is_padding(scales.sizes[k])) return -static_cast<A>(INFINITY);
  if (a.metric == Metric::SquaredEuclidean) return -score;
  if (a.metric == Metric::Euclidean) return -static_cast<A>(sqrt(static_cast<double>(score)));
  return a.metric == Metric::Dot ? score : score * of_query * scales.of_prototypes[k] - 1;
}

// What the logit of query q and prototype p sends back. For a distance, pull * (p - q) to q and its
// opposite to p. For a product, pull * p + query * q to q, and pull * q + prototype * p to p.
template <class A>
struct PairWeights {
  A pull, query, prototype;
};

template <class A>
RDFML_INLINE PairWeights<A> pair_weights(const ProtoBackward& a, int64_t b, int64_t q, int64_t k) {
  const int64_t at = (b * a.shape.queries + q) * a.shape.ways + k;
  const A grad = static_cast<const A*>(a.grad_logits)[at];
  const Scales<A> scales = a.scales_of<A>(b);
  if (a.is_padding(scales.sizes[k])) return {0, 0, 0};
  if (a.metric == Metric::SquaredEuclidean) return {2 * grad, 0, 0};
  if (a.metric == Metric::Dot) return {grad, 0, 0};
  const A logit = static_cast<const A*>(a.logits)[at];
  if (a.metric == Metric::Euclidean) return {logit == 0 ? 0 : -grad / logit, 0, 0};
  const A of_query = scales.of_queries[q], of_prototype = scales.of_prototypes[k];
  const A radial = -grad * (logit + 1);
  return {grad * of_query * of_prototype, radial * of_query * of_query,
          radial * of_prototype * of_prototype};
}

// V is a scalar on CUDA and a vector on the CPU.
template <bool Product, class A, class V>
RDFML_INLINE void add_pair_gradient(const PairWeights<A>& w, V q, V p, V& grad_q, V& grad_p) {
  if constexpr (Product) {
    grad_q += w.pull * p + w.query * q;
    grad_p += w.pull * q + w.prototype * p;
  } else {
    const V gap = p - q;
    grad_q += w.pull * gap;
    grad_p -= w.pull * gap;
  }
}

// What a prototype is the weighted sum of its members times.
template <class A>
RDFML_INLINE A inverse_size(const ProtoForward& a, A size) {
  return a.is_padding(size) ? 0 : 1 / size;
}

}  // namespace rdfml
