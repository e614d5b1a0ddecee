#pragma once

#include <functional>
#include <random>
#include <vector>

#include "src/array/elementwise.h"
#include "tests/support/catch.h"

namespace tessera::test {

// Makes arrays on one device. The same calls give the same values on the other.
class Inputs {
 public:
  explicit Inputs(Device device) : device_(device) {}

  Array empty(const Shape& shape, DType dtype = f32) const { return {shape, dtype, device_}; }
  Array of(const std::vector<double>& values, const Shape& shape, DType dtype = f32) const;
  Array normal(const Shape& shape, DType dtype = f32);
  Array integers(const Shape& shape, std::int64_t low, std::int64_t high, DType dtype = i64);

 private:
  Device device_;
  std::mt19937 random_{7};
};

using Arrays = std::vector<Array>;

// Checks that `compute` gives the same arrays on the GPU as on the CPU, and meets the same fault.
// Floats may differ by `roundings` of their dtype, relative to their size or to 1.
void check_like_cpu(const std::function<Arrays(Inputs&)>& compute, double roundings = 16);

}  // namespace tessera::test
