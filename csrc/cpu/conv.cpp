#include "common/conv.h"

#include <algorithm>
#include <vector>

#include "cpu/epilogue.h"
#include "cpu/gemm.h"
#include "cpu/sparse_conv.h"

namespace rdfml::RDFML_ISA {
namespace {

constexpr int64_t kPackedFloats = 32768;  // An eighth to a quarter of L2.
constexpr int64_t kChunkPixels = 768;     // Enough that packing their weights costs little.

static_assert(kMostProductsInPlace * kPanel <= kPackedFloats);

// Along one axis, the taps of an output that fall inside the input.
struct Span {
  int64_t first_tap = 0, count = 0, first_input = 0;

  bool like(const Span& other) const {
    return count == other.count && first_tap == other.first_tap;
  }
};

struct Axis {
  std::vector<Span> spans, kinds;
  int64_t tap_step, input_step;

  Axis(const Conv& a, int64_t outputs, int64_t inputs, int64_t taps, int64_t padding)
      : spans(outputs), tap_step(a.transposed ? a.stride : 1), input_step(a.transposed ? -1 : 1) {
    for (int64_t o = 0; o < outputs; ++o) {
      Span& span = spans[o];
      for (int64_t tap = 0; tap < taps; ++tap) {
        if (a.transposed && (o + padding - tap) % a.stride) continue;
        const int64_t i =
            a.transposed ? (o + padding - tap) / a.stride : o * a.stride - padding + tap;
        if (i >= 0 && i < inputs && span.count++ == 0) span.first_tap = tap, span.first_input = i;
      }
      const auto known = [&](const Span& kind) { return kind.like(span); };
      if (std::none_of(kinds.begin(), kinds.end(), known)) kinds.push_back(span);
    }
  }
};

struct Geometry : Conv {
  Axis rows, columns;

  explicit Geometry(const Conv& a)
      : Conv(a),
        rows(a, out.height, in.height, filters.height, top),
        columns(a, out.width, in.width, filters.width, left) {}

  RDFML_INLINE int64_t lines() const { return out.batch * out.height; }

  // Calls body(tap, offset in x from the first tap's pixel) for each tap of such an output.
  template <class F>
  RDFML_INLINE void each_tap(const Span& down, const Span& across, const F& body) const {
    for (int64_t i = 0; i < down.count; ++i) {
      const int64_t first = (down.first_tap + i * rows.tap_step) * filters.width + across.first_tap;
      for (int64_t j = 0; j < across.count; ++j) {
        body(first + j * columns.tap_step, in.pixel(0, i, j) * rows.input_step);
      }
    }
  }
};

// Outputs that have the same taps. The last is repeated if there are too few.
struct Pixels {
  const Span *down, *across;
  const float* x[kTileRows];
  float* y[kTileRows];
};

std::vector<Pixels> group_pixels(const Geometry& g, int64_t begin, int64_t end) {
  std::vector<Pixels> groups;
  groups.reserve((end - begin) * g.out.width / kTileRows + 16);
  for (const Span& down : g.rows.kinds) {
    for (const Span& across : g.columns.kinds) {
      int filled = kTileRows;
      int64_t image = begin / g.out.height, row = begin % g.out.height;
      for (int64_t line = begin; line < end; ++line, ++row) {
        if (row == g.out.height) row = 0, ++image;
        if (!g.rows.spans[row].like(down)) continue;
        const float* x = g.x + g.in.pixel(image, g.rows.spans[row].first_input, 0);
        for (int64_t column = 0; column < g.out.width; ++column) {
          const Span& span = g.columns.spans[column];
          if (!span.like(across)) continue;
          if (filled == kTileRows) groups.push_back({&down, &across, {}, {}}), filled = 0;
          groups.back().x[filled] = x + span.first_input * g.in.channels;
          groups.back().y[filled++] = g.y + g.out.pixel(0, line, column);
        }
      }
      for (; filled < kTileRows; ++filled) {
        groups.back().x[filled] = groups.back().x[filled - 1];
        groups.back().y[filled] = groups.back().y[filled - 1];
      }
    }
  }
  return groups;
}

// The group whose memory to ask for meanwhile. A shallow layer would otherwise mostly wait for it.
RDFML_INLINE const Pixels& after(const Pixels& pixels, const std::vector<Pixels>& groups) {
  return &pixels == &groups.back() ? pixels : (&pixels)[1];
}

template <class Sums>
RDFML_INLINE void store_tile(Sums& tile, float* const* y, int64_t first, int64_t channels) {
  float* to[kTileRows];  // A store might otherwise change `y`, for all that the compiler knows.
  for (int row = 0; row < kTileRows; ++row) to[row] = y[row] + first;
  tile.each([&](V& sum, int row, int c)
                RDFML_INLINE_LAMBDA { store(to[row] + c, sum, channels - c); });
}

// A block of the weight, packed as one panel after another.
struct Block {
  const float* packed;
  int64_t pitch;  // from one panel to the next
  Interval inputs, outputs;
};

// Adds what the block's inputs give to its outputs. Every panel of it suits `Sums`.
template <class Sums, bool Whole>
__attribute__((noinline)) void multiply(const Geometry& g, const std::vector<Pixels>& groups,
                                        const Block block) {
  const int64_t input = block.inputs.begin, depth = block.inputs.end - input;
  const bool finishes = g.epilogue && block.inputs.end == g.in.channels;
  const bool continues = input > 0 || g.accumulates;
  for (const Pixels& pixels : groups) {
    if (continues && !finishes && pixels.down->count * pixels.across->count == 0) continue;
    const Pixels& next = after(pixels, groups);
    const float* panel = block.packed;
    for (int64_t o = block.outputs.begin; o < block.outputs.end;
         o += kPanel, panel += block.pitch) {
      const int64_t outputs = Whole ? kPanel : block.outputs.end - o;
      Sums tile;
      tile.each([&](V& sum, int row, int c) RDFML_INLINE_LAMBDA {
        const float* from = continues ? pixels.y[row] : g.bias;
        sum = from ? load(from + o + c, outputs - c) : V{};
        __builtin_prefetch(next.y[row] + o + c, 0, 2);
      });
      g.each_tap(*pixels.down, *pixels.across, [&](int64_t tap, int64_t at) RDFML_INLINE_LAMBDA {
        const float* x[kTileRows];
        for (int row = 0; row < kTileRows; ++row) x[row] = pixels.x[row] + at + input;
        tile.add([&](int row, int64_t k) RDFML_INLINE_LAMBDA { return x[row][k]; },
                 panel + tap * tap_pitch(depth), depth);
      });
      if (finishes) finish(g, tile, pixels.y, o, outputs);
      store_tile(tile, pixels.y, o, outputs);
    }
  }
}

// The same for any outputs: the whole panels together, and then what is left.
void pack_and_multiply(const Geometry& g, const std::vector<Pixels>& groups, Interval inputs,
                       Interval outputs) {
  const int64_t depth = inputs.end - inputs.begin, pitch = g.filters.taps() * tap_pitch(depth);
  const int64_t count = outputs.end - outputs.begin, rest = count % kPanel;
  float* packed = thread_workspace(ceil_div(count, kPanel) * pitch);
  pack(g.filters, inputs.begin, depth, outputs.begin, count, packed);
  const int64_t split = outputs.end - rest;
  if (count > rest) {
    multiply<Tile<kPanelVectors>, true>(g, groups, {packed, pitch, inputs, {outputs.begin, split}});
  }
  if (rest == 0) return;
  const Block last{packed + count / kPanel * pitch, pitch, inputs, {split, outputs.end}};
  with_tile(rest, [&](auto tile) { multiply<decltype(tile), false>(g, groups, last); });
}

// Some channels of a depthwise convolution. Each tap, and then the bias, is a row of `weights`.
template <int Vectors, bool Whole>
__attribute__((noinline)) void filter_channels(const Geometry& g, const std::vector<Pixels>& groups,
                                               const float* weights, int64_t pitch,
                                               const Interval channels) {
  const float* bias = weights + g.filters.taps() * pitch;
  for (const Pixels& pixels : groups) {
    const Pixels& next = after(pixels, groups);
    const int64_t newest =
        g.transposed ? 0 : g.in.pixel(0, next.down->count - 1, 0);  // of its rows
    for (int64_t first = channels.begin; first < channels.end; first += Vectors * kWidth) {
      const int64_t n = Whole ? kWidth : channels.end - first;
      Tile<Vectors> tile;
      tile.each([&](V& sum, int row, int c) RDFML_INLINE_LAMBDA {
        sum = load(bias + first + c, kWidth);
        __builtin_prefetch(next.y[row] + first + c, 0, 2);
        __builtin_prefetch(next.x[row] + newest + first + c, 0, 2);
      });
      g.each_tap(*pixels.down, *pixels.across, [&](int64_t tap, int64_t at) RDFML_INLINE_LAMBDA {
        tile.each([&](V& sum, int row, int c) RDFML_INLINE_LAMBDA {
          sum += load(pixels.x[row] + at + first + c, n) *
                 load(weights + tap * pitch + first + c, kWidth);
        });
      });
      const int64_t count = Whole ? Vectors * kWidth : n;
      if (g.epilogue) finish(g, tile, pixels.y, first, count);
      store_tile(tile, pixels.y, first, count);
    }
  }
}

}  // namespace

template <>
void run(const DirectConv& a, Context&) {
  if (convolve_if_sparse(a)) return;
  const Geometry g(a);
  const int64_t taps = a.filters.taps(), panels = ceil_div(a.out.channels, kPanel);
  const int64_t most = greater(16, kPackedFloats / (taps * kPanel));
  // Transposed, a block's outputs are adjacent in the weight, so a wider one is read faster.
  const int64_t blocks = ceil_div(a.in.channels, a.transposed ? lesser(most, 512) : most);
  const int64_t step = ceil_div(ceil_div(a.in.channels, blocks), 16) * 16;
  // With few inputs, several panels are packed at once. A pixel is then written in one sweep.
  const int64_t sweeps = ceil_div(panels, greater(1, most / step));
  const int64_t uses = a.transposed ? a.in.pixels() : a.out.pixels();  // of each weight
  const int64_t least = lesser(g.lines(), ceil_div(uses, kChunkPixels));
  const int64_t chunks = even_parts(least, g.lines(), panels);
  const int64_t parts = even_parts(sweeps, panels, chunks);
  const int64_t cost = a.out.pixels() / chunks * taps * a.in.channels * (panels / parts);
  parallel_for(chunks * parts, cost, [&](int64_t task) {
    const int64_t chunk = task / parts, part = task % parts;
    const Interval outputs{panels * part / parts * kPanel,
                           lesser(a.out.channels, panels * (part + 1) / parts * kPanel)};
    const auto groups =
        group_pixels(g, g.lines() * chunk / chunks, g.lines() * (chunk + 1) / chunks);
    for (int64_t input = 0; input < a.in.channels; input += step) {
      pack_and_multiply(g, groups, {input, lesser(a.in.channels, input + step)}, outputs);
    }
  });
}

template <>
void run(const DepthwiseConv& a, Context& context) {
  const Geometry g(a);
  const int64_t channels = a.in.channels, taps = a.filters.taps();
  const int64_t pitch = ceil_div(channels, kWidth) * kWidth;
  float* weights = context.scratch<float>((taps + 1) * pitch);  // The last row is the bias.
  for (int64_t c = 0; c < pitch; ++c) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      weights[tap * pitch + c] = c < channels ? a.filters.data[c * taps + tap] : 0;
    }
    weights[taps * pitch + c] = a.bias && c < channels ? a.bias[c] : 0;
  }
  const int64_t least = lesser(g.lines(), ceil_div(a.out.pixels(), kChunkPixels));
  const int64_t chunks = even_parts(least, g.lines(), 1);
  parallel_for(chunks, a.out.pixels() / chunks * channels, [&](int64_t chunk) {
    const int64_t begin = g.lines() * chunk / chunks, end = g.lines() * (chunk + 1) / chunks;
    const auto groups = group_pixels(g, begin, end);
    const int64_t split = channels / (2 * kWidth) * (2 * kWidth);
    filter_channels<2, true>(g, groups, weights, pitch, {0, split});
    if (split < channels) filter_channels<1, false>(g, groups, weights, pitch, {split, channels});
  });
}

// Library convolutions put output channels in the vector lanes, and so waste most lanes here. This
// one puts taps and channels there: a matrix product gives what each input pixel adds to the
// patch around it, and the patches are then summed on a padded canvas.
template <>
void run(const StemGradient& a, Context& context) {
  const Filters& f = a.filters;
  const int64_t depth = a.in.channels, colours = a.out.channels, run = f.width * colours;
  const int64_t shares = f.height * run, panels = ceil_div(shares, kPanel);
  float* packed = context.scratch<float>(panels * depth * kPanel);
  for (int64_t s = 0; s < panels * kPanel; ++s) {
    const int64_t at = s / colours * f.tap_stride + s % colours * f.output_stride;
    for (int64_t k = 0; k < depth; ++k) {
      const float value = s < shares ? f.data[at + k * f.input_stride] : 0;
      packed[(s / kPanel * depth + k) * kPanel + s % kPanel] = value;
    }
  }
  const int64_t height = greater(a.top + a.out.height, (a.in.height - 1) * a.stride + f.height);
  const int64_t width = greater(a.left + a.out.width, (a.in.width - 1) * a.stride + f.width);
  const int64_t pitch = width * colours + kWidth, patch = panels * kPanel + kWidth;
  const int64_t room = ceil_div(a.in.width, kTileRows) * kTileRows * patch;
  // Patches so far apart do not overlap. A load that straddled a recent store would wait for it.
  const int64_t apart = ceil_div(run + kWidth, a.stride * colours);
  parallel_for(a.in.batch, a.in.height * a.in.width * depth, [&](int64_t image) {
    float* patches = thread_workspace(room + height * pitch);
    float* canvas = patches + room;
    std::memset(canvas, 0, height * pitch * sizeof(float));
    for (int64_t row = 0; row < a.in.height; ++row) {
      for (int64_t s = 0; s < shares; s += kPanel) {
        with_tile(shares - s, [&](auto tile) {
          multiply<decltype(tile)>(a.x + a.in.pixel(image, row, 0), depth, 1, packed + s * depth,
                                   patches + s, a.in.width, depth, false, patch);
        });
      }
      for (int64_t first = 0; first < apart; ++first) {
        for (int64_t i = first; i < a.in.width; i += apart) {
          float* corner = canvas + row * a.stride * pitch + i * a.stride * colours;
          for (int64_t at = 0; at < run; at += kWidth) {
            for (int64_t down = 0; down < f.height; ++down) {
              float* to = corner + down * pitch + at;
              const V share = load(patches + i * patch + down * run + at, kWidth);
              store(to, load(to, kWidth) + keep_first<float>(share, run - at), kWidth);
            }
          }
        }
      }
    }
    for (int64_t row = 0; row < a.out.height; ++row) {
      std::memcpy(a.y + a.out.pixel(image, row, 0),
                  canvas + (a.top + row) * pitch + a.left * colours,
                  a.out.width * colours * sizeof(float));
    }
  });
}

}  // namespace rdfml::RDFML_ISA
