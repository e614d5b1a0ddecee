#include "src/verify/slopes.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "src/dispatch/names.h"
#include "src/verify/replay.h"

namespace tessera::verify {
namespace {

// Measures how the outputs, weighted by their seeds, follow one element of the inputs.
class Slopes {
 public:
  // Tessera's own ops take f64. A user's kernel may know only the dtypes that it was given.
  explicit Slopes(const Case& test) : test_(test), inputs_(test.inputs) {
    const bool takes_f64 = test.op.name().find("::") == std::string_view::npos;
    for (Values& input : inputs_) {
      if (takes_f64 && is_floating(input.dtype)) input.dtype = f64;
    }
    for (const int operand : test.differentiated) note(inputs_[operand].dtype);
    middle_ = terms();
  }

  double accuracy() const { return is_f64_ ? 1e-6 : 1e-3; }

  double at(int operand, std::int64_t index, double claimed) {
    double& value = inputs_[operand].reals[index];
    const double start = value;
    const double step = is_f64_ ? 1e-6 : std::max(1.0, std::abs(start)) / 512;
    value = start + step;
    const std::vector<double> above = terms();
    value = start - step;
    const std::vector<double> below = terms();
    value = start;

    double right = 0, left = 0, rounding = 0;
    for (std::size_t i = 0; i < middle_.size(); ++i) {
      if (above[i] == below[i] && above[i] == middle_[i]) continue;
      right += (above[i] - middle_[i]) / step;
      left += (middle_[i] - below[i]) / step;
      rounding += 2 * std::numeric_limits<float>::epsilon() * std::abs(middle_[i]) / step;
    }
    // The long step that f32 needs may cross a kink, so it only bounds the slope from both sides.
    const bool is_within = !is_f64_ && claimed >= std::min(left, right) - rounding &&
                           claimed <= std::max(left, right) + rounding;
    return is_within ? claimed : (left + right) / 2;
  }

 private:
  void note(DType dtype) {
    require(dtype == f64 || dtype == f32,
            "finite differences need f32 or f64, but this call has {}", dtype);
    is_f64_ &= dtype == f64;
  }

  std::vector<double> terms() {
    const std::vector<Tensor> outputs =
        call(test_, place_all(inputs_, {Layouts(inputs_.size()), test_.reference_device}));
    std::vector<double> weighted;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!test_.seeds[i]) continue;
      note(outputs[i].dtype());
      const std::vector<double> values = outputs[i].to_vector<double>();
      for (std::size_t j = 0; j < values.size(); ++j) {
        weighted.push_back(values[j] * test_.seeds[i]->reals[j]);
      }
    }
    return weighted;
  }

  const Case& test_;
  std::vector<Values> inputs_;
  bool is_f64_ = true;
  std::vector<double> middle_;
};

}  // namespace

void check_against_finite_differences(const Case& test) {
  constexpr std::int64_t kMostElements = 64;
  Slopes slopes(test);
  Dice dice(0);
  for (const int operand : test.differentiated) {
    const Values& gradient = *test.expected.gradients[operand];
    Values measured = gradient;
    const std::int64_t count = gradient.shape.numel();
    for (std::int64_t sample = 0; sample < std::min(count, kMostElements); ++sample) {
      const std::int64_t index = count <= kMostElements ? sample : dice.below(count);
      measured.reals[index] = slopes.at(operand, index, gradient.reals[index]);
    }
    expect_close(
        "against finite differences, the gradient of " + operand_name(test.arguments, operand),
        gradient, measured,
        {std::max(test.tolerance.relative_for(gradient.dtype), slopes.accuracy()),
         std::max(test.tolerance.absolute_for(gradient.dtype), slopes.accuracy())});
  }
}

}  // namespace tessera::verify
