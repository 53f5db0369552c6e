// A 3x3 convolution (stride 1, padding 1) from many channels to at most three, channels-last.
#pragma once

#include "common/image.h"

namespace rdfml {

constexpr int kThinChannels = 3;

struct ThinConv {
  DType dtype;
  ImageShape shape;
  int64_t out_channels;
  const void* x;
  const void* weight;  // (out_channels, C, 3, 3), contiguous
  void* y;
};

}  // namespace rdfml
