// The shape of a batch of channels-last images.
#pragma once

#include "common/bn_stats.h"

namespace rdfml {

struct ImageShape {
  int64_t batch, height, width, channels;

  RDFML_INLINE int64_t pixels() const { return batch * height * width; }
  RDFML_INLINE ChannelShape by_channel() const { return {pixels(), channels, 1}; }
  RDFML_INLINE int64_t pixel(int64_t n, int64_t row, int64_t column) const {
    return ((n * height + row) * width + column) * channels;
  }
};

}  // namespace rdfml
