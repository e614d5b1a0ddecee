#include <tessera/nn/optimizers.h>

#include <numbers>

namespace tessera::nn {
namespace {

// `remaining` takes the progress after the warm-up, from 0 to 1, to a height from 1 to 0.
Schedule rise_and_fall(std::int64_t warm_up, std::int64_t last, double floor,
                       double (*remaining)(double)) {
  require(warm_up >= 0 && floor >= 0 && floor <= 1,
          "a schedule needs a warm-up from 0 and a floor from 0 to 1, but got {} and {}", warm_up,
          floor);
  return [=](std::int64_t step) {
    if (step <= warm_up) return step == warm_up ? 1 : static_cast<double>(step) / warm_up;
    if (step >= last) return floor;
    return std::lerp(floor, 1.0, remaining(static_cast<double>(step - warm_up) / (last - warm_up)));
  };
}

}  // namespace

Schedule constant_schedule(std::int64_t warm_up) { return linear_schedule(warm_up, warm_up, 1); }

Schedule linear_schedule(std::int64_t warm_up, std::int64_t last, double floor) {
  return rise_and_fall(warm_up, last, floor, [](double progress) { return 1 - progress; });
}

Schedule cosine_schedule(std::int64_t warm_up, std::int64_t last, double floor) {
  return rise_and_fall(warm_up, last, floor, [](double progress) {
    return (1 + std::cos(std::numbers::pi * progress)) / 2;
  });
}

}  // namespace tessera::nn
