// Moving tiles of an image into Winograd's transformed domain, and back.
#pragma once

#include "common/image.h"
#include "cpu/winograd_schemes.h"

namespace rdfml::RDFML_ISA {

// One (rows, columns) matrix for each point. The padding keeps them out of each other's cache sets.
struct Planes {
  int64_t columns, stride;
  float* data = nullptr;

  Planes(int64_t rows, int64_t columns) : columns(columns), stride(rows * columns + 16) {}
  RDFML_INLINE float* at(int point, int64_t row = 0) const {
    return data + point * stride + row * columns;
  }
};

// Lays the planes out in this thread's workspace, and gives `extra` floats that follow them.
template <class... P>
float* place(int points, int64_t extra, P&... planes) {
  float* next = thread_workspace(points * (planes.stride + ...) + extra);
  ((planes.data = next, next += points * planes.stride), ...);
  return next;
}

// The same tiles, as they lie in the input or in the output.
struct Tiling {
  ImageShape image;
  int64_t down, across, step, margin;

  int64_t count() const { return image.batch * down * across; }

  // A function of (i, j) that gives the offset of the tile's pixel. That is negative outside the
  // image, and for tiles past the last.
  RDFML_INLINE auto offsets(int64_t tile) const {
    const uint64_t n = tile / (down * across), height = tile < count() ? image.height : 0;
    const uint64_t top = tile / across % down * step - margin, left = tile % across * step - margin;
    return [=, image = image](int i, int j) RDFML_INLINE_LAMBDA {
      const bool inside = top + i < height && left + j < static_cast<uint64_t>(image.width);
      return inside ? image.pixel(n, top + i, left + j) : -1;
    };
  }
};

template <class Scheme>
struct Tilings {
  static constexpr int kSide = Scheme::kIn.kRows, kPoints = kSide * kSide;
  static constexpr int kStep = Scheme::kOut.kRows;
  Tiling out, in;

  Tilings(const ImageShape& input, const ImageShape& output)
      : out{output, ceil_div(output.height, kStep), ceil_div(output.width, kStep), kStep, 0},
        in{input, out.down, out.across, Scheme::kInputStep, 1} {}
};

// Transforms the first `channels` at `image` of one tile into a row of each plane.
template <const auto& M, class T>
void gather(const T* image, int64_t channels, const Tiling& tiling, int64_t tile, Planes to,
            int64_t row) {
  const auto offset = tiling.offsets(tile);
  for (int64_t c = 0; c < channels; c += kLanes<float>) {
    const auto get = [&](int i, int j) RDFML_INLINE_LAMBDA {
      return offset(i, j) < 0 ? Vec<float>{} : load(image + offset(i, j) + c, kLanes<float>);
    };
    transform<M>(get, [&](int i, int j, Vec<float> v) RDFML_INLINE_LAMBDA {
      store(to.at(i * M.kRows + j, row) + c, v, kLanes<float>);
    });
  }
}

// The reverse. `bias` may be null.
template <const auto& M, class T>
void scatter(Planes from, int64_t row, const float* bias, const Tiling& tiling, int64_t tile,
             T* image, int64_t channels) {
  const auto offset = tiling.offsets(tile);
  for (int64_t c = 0; c < channels; c += kLanes<float>) {
    const Vec<float> shift = bias ? load(bias + c, kLanes<float>) : Vec<float>{};
    const auto get = [&](int i, int j) RDFML_INLINE_LAMBDA {
      return load(from.at(i * M.kColumns + j, row) + c, kLanes<float>);
    };
    transform<M>(get, [&](int i, int j, Vec<float> v) RDFML_INLINE_LAMBDA {
      if (offset(i, j) >= 0) store(image + offset(i, j) + c, v + shift, kLanes<float>);
    });
  }
}

// Filters into the transformed domain, or their gradients out of it.
template <const auto& M>
void transform_filters(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                       int64_t count) {
  for (int64_t f = 0; f < count; f += kLanes<float>) {
    const auto get = [&](int i, int j) RDFML_INLINE_LAMBDA {
      return load(from + (i * M.kColumns + j) * from_stride + f, kLanes<float>);
    };
    transform<M>(get, [&](int i, int j, Vec<float> v) RDFML_INLINE_LAMBDA {
      store(to + (i * M.kRows + j) * to_stride + f, v, kLanes<float>);
    });
  }
}

}  // namespace rdfml::RDFML_ISA
