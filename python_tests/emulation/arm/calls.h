// The kernels that run on aarch64, numbered alike on both sides of the pipe.
// Their arguments are plain structures, which x86-64 and aarch64 lay out in the same way.
#pragma once

#include "common/bn_stats.h"
#include "common/norm_act.h"
#include "common/pgd.h"
#include "common/proto.h"

#define RDFML_CALLS(X)        \
  X(0, Moments)               \
  X(1, SampleMoments)         \
  X(2, SampleMomentsBackward) \
  X(3, StatGap)               \
  X(4, MomentsBackward)       \
  X(5, NormAct)               \
  X(6, NormActBackward)       \
  X(7, ProtoForward)          \
  X(8, ProtoBackward)         \
  X(9, PgdStep)

struct Call {
  int64_t kernel;
  const void* args;  // in the caller's memory
};
