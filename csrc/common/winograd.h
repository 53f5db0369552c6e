// A 3x3 convolution (stride 1, padding 1) by Winograd's minimal filtering, channels-last.
#pragma once

#include "common/image.h"

namespace rdfml {

constexpr int kWinogradChannels = 32;  // Both sides have a multiple of this many.

// Up doubles the input by repeating pixels. Down, its adjoint, sums 2x2 windows of the output.
enum class Resample { None, Up, Down };

struct WinogradShape {
  DType dtype;  // Float or BFloat16
  Resample resample;
  ImageShape in, out;
};

struct WinogradConv {
  WinogradShape shape;
  const void* x;
  const float* weight;  // (3, 3, in.channels, out.channels)
  const float* bias;    // (out.channels), or null
  void* y;
};

struct WinogradWeightGrad {
  WinogradShape shape;
  const void* x;
  const void* grad_y;
  float* grad_weight;
};

}  // namespace rdfml
