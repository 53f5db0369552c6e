// BatchNorm, a residual and an activation, as the last step of a convolution.
#pragma once

#include "cpu/gemm.h"
#include "cpu/norm.h"

namespace rdfml::RDFML_ISA {

// What the epilogue makes of the sum of n channels from `c` on, for the pixel at `y`.
RDFML_INLINE V finished(const Conv& a, V sum, const float* y, int64_t c, int64_t n) {
  const Epilogue& e = *a.epilogue;
  V z = norm_at(e.table, a.out.channels, c, n)(sum);
  if (e.residual) z += load(e.residual + (y - a.y) + c, n);
  return e.smooth ? z * sigmoid(z) : e.act(z);
}

}  // namespace rdfml::RDFML_ISA
