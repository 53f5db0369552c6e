// A vector of channels from BatchNorm's table.
#pragma once

#include "common/norm_act.h"
#include "cpu/vec.h"

namespace rdfml::RDFML_ISA {

template <class A>
RDFML_INLINE Norm<Vec<A>> norm_at(const A* table, int64_t channels, int64_t c, int64_t n) {
  return {load(table + c, n), load(table + channels + c, n), load(table + 2 * channels + c, n),
          Vec<A>{}};
}

}  // namespace rdfml::RDFML_ISA
