#include "tests/cuda/gpu/compare.h"

#include <cmath>

#include "src/array/backend.h"

namespace tessera::test {
namespace {

template <class T>
std::vector<T> elements_of(const Array& array) {
  std::vector<T> elements(array.numel());
  download(elements.data(), cast(to_device(array, Device::cpu), dtype_of<T>()));
  return elements;
}

// The 16-bit floats are computed in f32, and rounded once.
double tolerance_of(DType dtype, double roundings) {
  if (dtype == f64) return roundings * 0x1p-52;
  return roundings * 0x1p-23 + (roundings == 0 || dtype == f32 ? 0
                                : dtype == f16                 ? 0x1p-10
                                                               : 0x1p-7);
}

void check_close(const Array& got, const Array& wanted, double roundings) {
  REQUIRE(got.shape() == wanted.shape());
  REQUIRE(got.dtype() == wanted.dtype());
  if (!is_floating(got.dtype())) {
    CHECK(elements_of<std::int64_t>(got) == elements_of<std::int64_t>(wanted));
    return;
  }
  const std::vector<double> gpu = elements_of<double>(got), cpu = elements_of<double>(wanted);
  const double tolerance = tolerance_of(got.dtype(), roundings);
  for (std::size_t i = 0; i < cpu.size(); ++i) {
    const bool agrees =
        std::isfinite(cpu[i])
            ? std::abs(gpu[i] - cpu[i]) <= tolerance * std::max(std::abs(cpu[i]), 1.0)
            : gpu[i] == cpu[i] || (std::isnan(gpu[i]) && std::isnan(cpu[i]));
    if (!agrees)
      FAIL(fmt::format("element {} is {} on the GPU and {} on the CPU", i, gpu[i], cpu[i]));
  }
}

std::pair<Arrays, int> with_fault(const std::function<Arrays(Inputs&)>& compute, Device device) {
  Inputs inputs(device);
  const Arrays outputs = compute(inputs);
  synchronize_devices();
  const int fault = peek_fault().kind;
  if (fault != Fault::none) CHECK_THROWS(throw_if_faulted());
  return {outputs, fault};
}

}  // namespace

Array Inputs::of(const std::vector<double>& values, const Shape& shape, DType dtype) const {
  return to_device(cast(upload(values.data(), shape, f64, Device::cpu), dtype), device_);
}

Array Inputs::normal(const Shape& shape, DType dtype) {
  std::normal_distribution<double> distribution;
  std::vector<double> values(shape.numel());
  for (double& value : values) value = distribution(random_);
  return of(values, shape, dtype);
}

Array Inputs::integers(const Shape& shape, std::int64_t low, std::int64_t high, DType dtype) {
  std::uniform_int_distribution<std::int64_t> distribution(low, high - 1);
  std::vector<double> values(shape.numel());
  for (double& value : values) value = static_cast<double>(distribution(random_));
  return of(values, shape, dtype);
}

void check_like_cpu(const std::function<Arrays(Inputs&)>& compute, double roundings) {
  const auto [wanted, cpu_fault] = with_fault(compute, Device::cpu);
  const auto [got, gpu_fault] = with_fault(compute, Device::cuda);
  CHECK(gpu_fault == cpu_fault);
  for (std::size_t output = 0; output < wanted.size(); ++output) {
    CAPTURE(output);
    REQUIRE(got[output].device() == Device::cuda);
    check_close(got[output], wanted[output], roundings);
  }
}

}  // namespace tessera::test
