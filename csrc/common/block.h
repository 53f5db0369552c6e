// A per-channel affine map, ReLU and 2x2 max-pooling in one pass, on channels-last data.
#pragma once

#include "common/bn_stats.h"

namespace rdfml {

// `winner` holds, for each output, its position 0..3 in the window, or this where ReLU gave zero.
constexpr int kNoWinner = 4;

struct ImageShape {
  int64_t batch, height, width, channels;

  RDFML_INLINE ChannelShape by_channel() const { return {batch * height * width, channels, 1}; }
  RDFML_INLINE int64_t pixel(int64_t n, int64_t row, int64_t column) const {
    return ((n * height + row) * width + column) * channels;
  }
  RDFML_INLINE ImageShape pooled() const { return {batch, height / 2, width / 2, channels}; }
};

struct BlockForward {
  DType dtype;
  ImageShape shape;
  const void* x;
  const void* affine;  // Acc (2, C): scale, shift
  void* y;
  uint8_t* winner;
  double* stats;  // (2, C) moments of x, or null
};

// The gradient of the affine map: sums over the winners of grad_y * (x - centre) and of grad_y.
struct BlockReduce {
  DType dtype;
  ImageShape shape;
  const void* grad_y;
  const uint8_t* winner;
  const void* x;
  const void* centre;  // Acc (C)
  double* sums;        // (2, C)
};

struct BlockBackward {
  DType dtype;
  ImageShape shape;
  const void* grad_y;
  const uint8_t* winner;
  const void* affine;
  const void* x;  // With stats and grad_stats, null when no gradient reaches the moments.
  const double* stats;
  const double* grad_stats;
  void* grad_x;
};

}  // namespace rdfml
