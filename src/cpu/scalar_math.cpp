#include "src/cpu/scalar_math.h"

#include <atomic>
#include <cmath>
#include <limits>
#include <numbers>

#include "src/array/backend.h"

namespace tessera::cpu::scalar {
namespace {

std::int64_t fault_on_zero_divisor() {
  std::int32_t expected = Fault::none;
  std::atomic_ref(backend(Device::cpu).fault()->kind)
      .compare_exchange_strong(expected, Fault::division_by_zero);
  return 0;
}

}  // namespace

// The processor traps on the lowest integer over -1.
std::int64_t divide(std::int64_t a, std::int64_t b) {
  return b == 0 ? fault_on_zero_divisor() : b == -1 ? multiply(a, b) : a / b;
}

std::int64_t fmod(std::int64_t a, std::int64_t b) {
  return b == 0 ? fault_on_zero_divisor() : b == -1 ? 0 : a % b;
}

std::int64_t pow(std::int64_t base, std::int64_t exponent) {
  if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent % 2 == 0 ? 1 : base;
  std::int64_t power = 1;
  for (; exponent > 0; exponent /= 2, base = multiply(base, base)) {
    if (exponent % 2 == 1) power = multiply(power, base);
  }
  return power;
}

double digamma(double x) {
  using std::numbers::pi;
  if (x == 0) return -1 / x;
  if (x < 0) {
    if (x == std::floor(x)) return std::numeric_limits<double>::quiet_NaN();
    return digamma(1 - x) - pi / std::tan(pi * (x - std::round(x)));
  }
  // Climb to where the asymptotic series, of Bernoulli numbers B(2k) / 2k, has converged.
  double climbed = 0;
  for (; x < 12; x += 1) climbed += 1 / x;
  double series = 0;
  for (const double term :
       {1.0 / 12, -691.0 / 32760, 1.0 / 132, -1.0 / 240, 1.0 / 252, -1.0 / 120, 1.0 / 12}) {
    series = (series + term) / (x * x);
  }
  return std::log(x) - 0.5 / x - series - climbed;
}

}  // namespace tessera::cpu::scalar
