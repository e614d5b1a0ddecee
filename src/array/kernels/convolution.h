#pragma once

#include <tessera/extend/array.h>

#include <array>

#include "src/array/kernel.h"
#include "src/array/kernels/epilogue.h"

namespace tessera::kernels {

// The three arrays of a 2-D cross-correlation, one of which is worked out from the other two.
// None is empty. All are row-major and have one dtype, f32 or bf16; sums are kept in f32.
struct Convolution {
  enum class Unknown : std::uint8_t { output, input, weight };

  const Array& output;  // [batch, out channels, out height, out width], or its gradient.
  const Array& input;   // [batch, in channels, height, width]
  const Array& weight;  // [out channels, in channels / groups, kernel height, kernel width]
  const Array& bias;    // f32[out channels], added to an unknown output. It may be left out.
  // The output itself, or the gradient of the input or of the weight.
  Unknown unknown;
  std::int64_t groups;
  // Each for the height, then the width. Both edges are padded with zeros.
  std::array<std::int64_t, 2> stride;
  std::array<std::int64_t, 2> padding;
  std::array<std::int64_t, 2> dilation;
  // For an unknown output.
  Epilogue* epilogue = nullptr;

  Device device() const { return output.device(); }
};

// A device may leave this one out: its convolutions then multiply matrices of image patches, as
// those in f64 do everywhere.
inline constinit Kernel<const Convolution&> convolve{"convolve"};

}  // namespace tessera::kernels
