// The logistic function. It is one chain of dependent steps, too long for a processor to overlap
// with the next by itself, so several vectors take each step together.
#pragma once

#include "cpu/vec.h"

namespace rdfml::RDFML_ISA {

template <int Count>
RDFML_INLINE void sigmoids(const Vec<double>* z, Vec<double>* out) {
  for (int i = 0; i < Count; ++i) {
    for (int j = 0; j < kLanes<double>; ++j) out[i][j] = 1 / (1 + std::exp(-z[i][j]));
  }
}

// exp(-z) is 2^n exp(r), where r is so small that seven terms of its series are exact in a float.
template <int Count>
RDFML_INLINE void sigmoids(const Vec<float>* z, Vec<float>* out) {
  using V = Vec<float>;
  constexpr float kLimit = 80, kLog2 = 0.69314718f;
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves n, biased, in the lowest bits.
  const auto each = [](const auto& step) RDFML_INLINE_LAMBDA {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) step(i);
  };
  V r[Count], shifted[Count], series[Count];
  each([&](int i) RDFML_INLINE_LAMBDA { r[i] = z[i] > kLimit ? V{} - kLimit : -z[i]; });
  each([&](int i) RDFML_INLINE_LAMBDA { shifted[i] = r[i] * (1 / kLog2) + kRounder; });
  each([&](int i) RDFML_INLINE_LAMBDA { r[i] -= (shifted[i] - kRounder) * kLog2; });
  each([&](int i) RDFML_INLINE_LAMBDA { series[i] = r[i] * (1.f / 720) + 1.f / 120; });
#pragma GCC unroll 5
  for (const float term : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    each([&](int i) RDFML_INLINE_LAMBDA { series[i] = series[i] * r[i] + term; });
  }
  each([&](int i) RDFML_INLINE_LAMBDA {
    out[i] = z[i] < -kLimit ? V{} : 1 / (1 + series[i] * (V)((Bits32)shifted[i] << 23));
  });
}

template <class V>
RDFML_INLINE V sigmoid(V z) {
  sigmoids<1>(&z, &z);
  return z;
}

// As for_each_vector, with body(offset, lanes, z, sigmoid(z)), where z is argument(offset, lanes).
// Only float32 takes several at a time, since each type that did would slow the build.
template <class T, class Argument, class F>
RDFML_INLINE void for_each_sigmoid(int64_t size, const Argument& argument, const F& body) {
  constexpr int kCount = 4, kStep = kLanes<T>;
  int64_t first = 0;
  for (; std::is_same_v<T, float> && first + kCount * kStep <= size; first += kCount * kStep) {
    Vec<T> z[kCount], gates[kCount];
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) z[i] = argument(first + i * kStep, kStep);
    sigmoids<kCount>(z, gates);
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) body(first + i * kStep, kStep, z[i], gates[i]);
  }
  for_each_vector<T>(size - first, [&](int64_t at, int64_t n) RDFML_INLINE_LAMBDA {
    const Vec<T> z = argument(first + at, n);
    body(first + at, n, z, sigmoid(z));
  });
}

}  // namespace rdfml::RDFML_ISA
