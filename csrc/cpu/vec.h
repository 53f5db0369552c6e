// Vectors as wide as the instruction set being built for, on the GCC and Clang vector extension.
// Arithmetic and comparisons are the language's own; only loads, stores and sums need code.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/runtime.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define RDFML_INLINE_LAMBDA __attribute__((always_inline))

namespace rdfml::RDFML_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class E, int Lanes>
struct SimdOf {
  typedef E type __attribute__((vector_size(Lanes * sizeof(E))));
};
template <class E, int Lanes>
using Simd = typename SimdOf<E, Lanes>::type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Acc<T>);
template <class T>
using Vec = Simd<Acc<T>, kLanes<T>>;
// Integers in the lanes of Vec<T>, as its comparisons give them.
template <class T>
using Ints = decltype(Vec<T>{} < Vec<T>{});

// The first `bytes` bytes at p, then zeros. Nothing past them is touched.
template <class V>
RDFML_INLINE V load_bytes(const void* p, int64_t bytes) {
  V v{};
  if (bytes >= static_cast<int64_t>(sizeof(V))) {
    std::memcpy(&v, p, sizeof(V));
    return v;
  }
#ifdef __AVX512F__
  if constexpr (sizeof(V) <= 64) {
    const __m512i wide = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, p);
    std::memcpy(&v, &wide, sizeof(V));
    return v;
  }
#endif
  V part{};
  std::memcpy(&part, p, bytes);
  return part;
}

template <class V>
RDFML_INLINE void store_bytes(void* p, V v, int64_t bytes) {
  if (bytes >= static_cast<int64_t>(sizeof(V))) {
    std::memcpy(p, &v, sizeof(V));
    return;
  }
#ifdef __AVX512F__
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(p, mask, (__m512i)v);
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(p, mask, (__m256i)v);
  if constexpr (sizeof(V) == 16) return _mm_mask_storeu_epi8(p, mask, (__m128i)v);
#endif
  const V part = v;
  std::memcpy(p, &part, bytes);
}

using Bits16 = Simd<uint16_t, kLanes<float>>;
using Bits32 = Simd<uint32_t, kLanes<float>>;

RDFML_INLINE Vec<float> widen(Bits16 bits, BFloat16) {
#if defined(__AVX512F__)
  return (Vec<float>)((Bits32)_mm512_cvtepu16_epi32((__m256i)bits) << 16);
#elif defined(__AVX2__)
  return (Vec<float>)((Bits32)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
  return (Vec<float>)(__builtin_convertvector(bits, Bits32) << 16);
#endif
}

// Bits whose upper half is the nearest bfloat16, with ties to even.
RDFML_INLINE Bits32 carried_to_nearest(Vec<float> v) {
  return (Bits32)v + 0x7fff + (((Bits32)v >> 16) & 1);
}

RDFML_INLINE Bits16 upper_halves(Bits32 bits) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Bits16)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)(bits >> 16)),
                                  _mm256_extracti128_si256((__m256i)(bits >> 16), 1));
#else
  return __builtin_convertvector(bits >> 16, Bits16);
#endif
}

RDFML_INLINE Bits16 narrow(Vec<float> v, BFloat16) {
#ifdef __AVX512BF16__
  return (Bits16)_mm512_cvtneps_pbh(v);
#else
  return upper_halves(v == v ? carried_to_nearest(v) : Bits32{} + 0x7fc00000);
#endif
}

RDFML_INLINE Vec<float> widen(Bits16 bits, Half) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#else
  Vec<float> v{};
  for (int i = 0; i < kLanes<float>; ++i) v[i] = Half(bits[i], Half::from_bits());
  return v;
#endif
}

RDFML_INLINE Bits16 narrow(Vec<float> v, Half) {
#if defined(__AVX512F__)
  return (Bits16)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Bits16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  Bits16 bits{};
  for (int i = 0; i < kLanes<float>; ++i) bits[i] = Half(v[i]).x;
  return bits;
#endif
}

// The first n elements at p, converted to Acc<T>; other lanes are zero.
template <class T>
RDFML_INLINE Vec<T> load(const T* p, int64_t n) {
  if constexpr (sizeof(T) == 2) {
    return widen(load_bytes<Bits16>(p, n * 2), T{});
  } else {
    return load_bytes<Vec<T>>(p, n * sizeof(T));
  }
}

template <class T>
RDFML_INLINE void store(T* p, Vec<T> v, int64_t n) {
  if constexpr (sizeof(T) == 2) {
    store_bytes(p, narrow(v, T{}), n * 2);
  } else {
    store_bytes(p, v, n * sizeof(T));
  }
}

template <class T>
RDFML_INLINE Ints<T> load_small(const uint8_t* p, int64_t n) {
  const auto bytes = load_bytes<Simd<uint8_t, kLanes<T>>>(p, n);
#ifdef __AVX512F__  // GCC converts bytes one lane at a time.
  if constexpr (kLanes<T> == 16) return (Ints<T>)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
  if constexpr (kLanes<T> == 8) return (Ints<T>)_mm256_cvtepu8_epi32(__m128i{(long long)bytes, 0});
#endif
  return __builtin_convertvector(bytes, Ints<T>);
}

template <class T>
RDFML_INLINE void store_small(uint8_t* p, Ints<T> v, int64_t n) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (kLanes<T> == 8) {
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v),
                                          _mm256_extracti128_si256((__m256i)v, 1));
    return store_bytes(p, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)), n);
  }
#endif
  store_bytes(p, __builtin_convertvector(v, Simd<uint8_t, kLanes<T>>), n);
}

// v with the lanes from n on set to zero.
template <class T>
RDFML_INLINE Vec<T> keep_first(Vec<T> v, int64_t n) {
  if (n >= kLanes<T>) return v;
  Vec<T> lane{};
  for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
  return lane < static_cast<Acc<T>>(n) ? v : Vec<T>{};
}

// Calls body(offset, lanes) along [0, size): whole vectors, then what is left.
template <class T, class F>
RDFML_INLINE void for_each_vector(int64_t size, const F& body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) body(i, kLanes<T>);
  if (i < size) body(i, size - i);
}

template <class From, class To>
RDFML_INLINE void convert(const From* from, To* to, int64_t count) {
  for_each_vector<float>(count, [&](int64_t i, int64_t n)
                                    RDFML_INLINE_LAMBDA { store(to + i, load(from + i, n), n); });
}

template <int First, class V, int... I>
RDFML_INLINE auto lanes_from(V v, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(v, v, (First + I)...);
}

template <int Which, class V>
RDFML_INLINE auto half_of(V v) {
  constexpr int half = sizeof(V) / sizeof(v[0]) / 2;
  return lanes_from<Which * half>(v, std::make_integer_sequence<int, half>{});
}

template <class V>
RDFML_INLINE auto sum(V v) {
  if constexpr (sizeof(V) == 2 * sizeof(v[0])) {
    return v[0] + v[1];
  } else {
    return sum(half_of<0>(v) + half_of<1>(v));
  }
}

// Calls body(offset, doubles) on v in double precision: once for doubles, twice for floats.
template <class V, class F>
RDFML_INLINE void as_doubles(V v, const F& body) {
  if constexpr (std::is_same_v<V, Vec<double>>) {
    body(0, v);
  } else {
    const auto wide = __builtin_convertvector(v, Simd<double, kLanes<float>>);
    body(0, half_of<0>(wide));
    body(kLanes<double>, half_of<1>(wide));
  }
}

// totals[i] += v[i] for the first n lanes.
template <class V>
RDFML_INLINE void add_to(double* totals, V v, int64_t n) {
  as_doubles(v, [&](int at, Vec<double> part) RDFML_INLINE_LAMBDA {
    if (at < n) store(totals + at, load(totals + at, n - at) + part, n - at);
  });
}

}  // namespace rdfml::RDFML_ISA
