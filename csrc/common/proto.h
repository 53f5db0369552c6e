// Logits from the distance between each query and each class mean.
#pragma once

#include "common/core.h"

namespace rdfml {

enum class Metric { SquaredEuclidean, Euclidean, Cosine };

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

struct ProtoForward {
  DType dtype;
  Metric metric;
  ProtoShape shape;
  Rows support, query;
  const int64_t* labels;  // (B, S); only ever compared, never used as an index
  void* logits;           // Acc (B, Q, K)
  void* prototypes;       // Acc (B, K, D)
  void* inverse_norms;    // Acc (B, Q + K), for the cosine alone
};

struct ProtoBackward {
  DType dtype;
  Metric metric;
  ProtoShape shape;
  Rows query;
  const int64_t* labels;
  const void *grad_logits, *logits, *prototypes, *inverse_norms;
  void *grad_support, *grad_query;
};

template <class A>
RDFML_INLINE A inverse_norm(A sum_squares) {
  return sum_squares == 0 ? 0 : static_cast<A>(1 / sqrt(static_cast<double>(sum_squares)));
}

template <class A>
RDFML_INLINE A distance_logit(Metric metric, A squared) {
  return metric == Metric::Euclidean ? -static_cast<A>(sqrt(static_cast<double>(squared)))
                                     : -squared;
}

// What the logit of query q and prototype p sends back. For a distance, pull * (p - q) to q and its
// opposite to p. For the cosine, pull * p + query * q to q, and pull * q + prototype * p to p.
template <class A>
struct PairWeights {
  A pull, query, prototype;
};

template <class A>
RDFML_INLINE PairWeights<A> pair_weights(const ProtoBackward& a, int64_t b, int64_t q, int64_t k) {
  const int64_t at = (b * a.shape.queries + q) * a.shape.ways + k;
  const A grad = static_cast<const A*>(a.grad_logits)[at];
  if (a.metric == Metric::SquaredEuclidean) return {2 * grad, 0, 0};
  const A logit = static_cast<const A*>(a.logits)[at];
  if (a.metric == Metric::Euclidean) return {logit == 0 ? 0 : -grad / logit, 0, 0};
  const A* norms = static_cast<const A*>(a.inverse_norms) + b * (a.shape.queries + a.shape.ways);
  const A of_query = norms[q], of_prototype = norms[a.shape.queries + k];
  const A radial = -grad * (logit + 1);
  return {grad * of_query * of_prototype, radial * of_query * of_query,
          radial * of_prototype * of_prototype};
}

// V is a scalar on CUDA and a vector on the CPU.
template <bool Cosine, class A, class V>
RDFML_INLINE void add_pair_gradient(const PairWeights<A>& w, V q, V p, V& grad_q, V& grad_p) {
  if constexpr (Cosine) {
    grad_q += w.pull * p + w.query * q;
    grad_p += w.pull * q + w.prototype * p;
  } else {
    const V gap = p - q;
    grad_q += w.pull * gap;
    grad_p -= w.pull * gap;
  }
}

RDFML_INLINE int64_t class_size(const int64_t* labels, int64_t supports, int64_t k) {
  int64_t size = 0;
  for (int64_t s = 0; s < supports; ++s) size += labels[s] == k;
  return size;
}

}  // namespace rdfml
