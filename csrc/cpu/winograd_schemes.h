// Winograd's F(4x4, 3x3) at the points 0, 1, -1, 2, -2 and infinity (Lavin and Gray, 2016).
//
// A tile of the output is Out [(Filter w Filter') * (In x In')] Out', which takes 36 products for
// 16 pixels instead of 144. With resampling folded in, the point -1 drops out, and 25 remain.
#pragma once

#include "cpu/vec.h"

namespace rdfml::RDFML_ISA {

template <int Rows, int Columns>
struct Matrix {
  static constexpr int kRows = Rows, kColumns = Columns;
  float at[Rows][Columns];
};

struct Plain {
  static constexpr int kInputStep = 4;
  static constexpr Matrix<6, 6> kIn{{{4, 0, -5, 0, 1, 0},
                                     {0, -4, -4, 1, 1, 0},
                                     {0, 4, -4, -1, 1, 0},
                                     {0, -2, -1, 2, 1, 0},
                                     {0, 2, -1, -2, 1, 0},
                                     {0, 4, 0, -5, 0, 1}}};
  static constexpr Matrix<6, 3> kFilter{{{1 / 4.f, 0, 0},
                                         {-1 / 6.f, -1 / 6.f, -1 / 6.f},
                                         {-1 / 6.f, 1 / 6.f, -1 / 6.f},
                                         {1 / 24.f, 1 / 12.f, 1 / 6.f},
                                         {1 / 24.f, -1 / 12.f, 1 / 6.f},
                                         {0, 0, 1}}};
  static constexpr Matrix<4, 6> kOut{
      {{1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}}};
};

template <int Rows, int Columns>
constexpr Matrix<Columns, Rows> transposed(const Matrix<Rows, Columns>& m) {
  Matrix<Columns, Rows> result{};
  for (int i = 0; i < Rows * Columns; ++i) {
    result.at[i % Columns][i / Columns] = m.at[i / Columns][i % Columns];
  }
  return result;
}

template <int Rows, int Inner, int Columns>
constexpr Matrix<Rows, Columns> operator*(const Matrix<Rows, Inner>& a,
                                          const Matrix<Inner, Columns>& b) {
  Matrix<Rows, Columns> result{};
  for (int i = 0; i < Rows * Columns; ++i) {
    const int row = i / Columns, column = i % Columns;
    for (int k = 0; k < Inner; ++k) result.at[row][column] += a.at[row][k] * b.at[k][column];
  }
  return result;
}

constexpr Matrix<5, 6> kWithoutMinusOne{
    {{1}, {0, 1}, {0, 0, 0, 1}, {0, 0, 0, 0, 1}, {0, 0, 0, 0, 0, 1}}};
constexpr Matrix<6, 4> kRepeatPixels{{{1}, {0, 1}, {0, 1}, {0, 0, 1}, {0, 0, 1}, {0, 0, 0, 1}}};
constexpr Matrix<2, 4> kSumPairs{{{1, 1, 0, 0}, {0, 0, 1, 1}}};

struct Upsampled {
  static constexpr int kInputStep = 2;
  static constexpr auto kIn = kWithoutMinusOne * Plain::kIn * kRepeatPixels;
  static constexpr auto kFilter = kWithoutMinusOne * Plain::kFilter;
  static constexpr auto kOut = Plain::kOut * transposed(kWithoutMinusOne);
};

struct Downsampled {
  static constexpr int kInputStep = 4;
  static constexpr auto kIn = kWithoutMinusOne * Plain::kIn;
  static constexpr auto kFilter = Upsampled::kFilter;
  static constexpr auto kOut = kSumPairs * Upsampled::kOut;
};

template <const auto& M>
constexpr auto kTransposed = transposed(M);

// put(i, j, (M X M')[i][j]), where X[i][j] is get(i, j). Unrolled, M's zeros and ones cost nothing.
template <const auto& M, class Get, class Put>
RDFML_INLINE void transform(const Get& get, const Put& put) {
  using V = Vec<float>;
  const auto dot = [](int row, const V* values) RDFML_INLINE_LAMBDA {
    V total = -V{};  // Adding to minus zero, unlike zero, is dropped by the compiler.
#pragma GCC unroll 6
    for (int k = 0; k < M.kColumns; ++k) {
      if (M.at[row][k] != 0) total += M.at[row][k] * values[k];
    }
    return total;
  };
  V half[M.kRows][M.kColumns];
  for (int j = 0; j < M.kColumns; ++j) {
    V column[M.kColumns];
#pragma GCC unroll 6
    for (int i = 0; i < M.kColumns; ++i) column[i] = get(i, j);
#pragma GCC unroll 6
    for (int i = 0; i < M.kRows; ++i) half[i][j] = dot(i, column);
  }
  for (int i = 0; i < M.kRows; ++i) {
#pragma GCC unroll 6
    for (int j = 0; j < M.kRows; ++j) put(i, j, dot(j, half[i]));
  }
}

}  // namespace rdfml::RDFML_ISA
