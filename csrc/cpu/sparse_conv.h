// A 1x1 convolution that skips the zeros of its input, of which a ReLU leaves half or more, in its
// result and in its gradient. The other products are summed in the dense kernel's order, so the
// choice between the two changes no value.
#pragma once

#include "common/conv.h"

namespace rdfml::RDFML_ISA {

// Whether it ran. It does only where it would be the faster, and only in the build for AVX2. With
// wider vectors a block of the weight outgrows L1, and nothing is gained.
bool convolve_if_sparse(const Conv& a);

}  // namespace rdfml::RDFML_ISA
