// BatchNorm on the batch's own statistics, then LeakyReLU, on channels-last data.
#pragma once

#include "common/core.h"

namespace rdfml {

// What both directions read. `table` is Acc (4, C): mean, 1 / deviation, weight, bias.
struct LeakyNormInput {
  DType dtype;
  int64_t pixels, channels;
  const void* x;
  const void* table;
  double leak;
};

struct LeakyNorm : LeakyNormInput {
  void* y;
};

struct LeakyNormBackward : LeakyNormInput {
  const void* grad_y;
  void* grad_x;
  double* sums;  // (2, C): the gradients of weight and bias
};

}  // namespace rdfml
