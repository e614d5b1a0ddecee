#include <bit>
#include <limits>
#include <numbers>

#include "tests/cpu/arrays.h"

namespace tessera::test {
namespace {

using expr::Prim;
using Real = long double;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();

Array apply(Prim prim, const std::vector<const Array*>& arrays, DType result) {
  expr::Graph graph;
  const expr::Expr a = graph.load(0, arrays[0]->dtype());
  const expr::Expr value = arrays.size() == 1
                               ? expr::apply(prim, {a})
                               : expr::apply(prim, {a, graph.load(1, arrays[1]->dtype())});
  Array out(arrays[0]->shape(), result, arrays[0]->device());
  const Array* outputs[] = {&out};
  kernels::map({*graph.finish({value}, {&result, 1}), outputs, {.arrays = arrays}});
  return out;
}

template <class T>
std::vector<T> special_values() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values = {Limits::quiet_NaN()};
  for (const double x : std::initializer_list<double>{0,
                                                      0.49999997,
                                                      0.5,
                                                      1,
                                                      1.5,
                                                      2,
                                                      2.5,
                                                      3,
                                                      88.7,
                                                      89.2,
                                                      95,
                                                      103.5,
                                                      710,
                                                      740,
                                                      0x1p23 - 0.5,
                                                      0x1p23 + 1,
                                                      0x1p52 - 0.5,
                                                      0x1p52 + 1,
                                                      Limits::denorm_min(),
                                                      Limits::min(),
                                                      Limits::max(),
                                                      kInfinity}) {
    values.insert(values.end(), {static_cast<T>(x), static_cast<T>(-x)});
  }
  return values;
}

// The special values, numbers of every magnitude, and more of the everyday ones.
template <class T>
std::vector<T> values_to_try() {
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  std::vector<T> values = special_values<T>();
  std::mt19937_64 engine(1);
  std::normal_distribution<T> normal;
  for (int i = 0; i < 2000; ++i) {
    const T any = std::bit_cast<T>(static_cast<Bits>(engine()));
    values.insert(values.end(), {std::isnan(any) ? 0 : any, normal(engine), 30 * normal(engine)});
  }
  return values;
}

// In units of the last place of `exact`, or of `scale` if that is larger.
template <class T>
double error_of(T got, Real exact, T scale = 0) {
  const T rounded = static_cast<T>(exact);
  if (is_same(got, rounded)) return 0;
  if (!std::isfinite(got) || !std::isfinite(rounded)) return kInfinity;
  const T magnitude = std::max({std::abs(rounded), scale, std::numeric_limits<T>::min()});
  return static_cast<double>(std::abs(got - exact) / (magnitude - std::nextafter(magnitude, T{0})));
}

Real sigmoid(Real x) { return 1 / (1 + std::exp(-x)); }

struct Function {
  const char* name;
  Prim prim;
  Real (*exact)(Real, Real);
  double ulps;
  double scale = 0;
};

#define UNARY(name, ...)                                                      \
  {                                                                           \
#name, Prim::name, [](Real x, Real) { return std::name(x); }, __VA_ARGS__ \
  }
#define BINARY(name, ulps, ...)                                                 \
  {                                                                             \
#name, Prim::name, [](Real a, Real b) -> Real { return __VA_ARGS__; }, ulps \
  }

// clang-format off
const Function kUnary[] = {
    UNARY(abs, 0), UNARY(floor, 0), UNARY(ceil, 0), UNARY(trunc, 0), UNARY(sqrt, 1), UNARY(exp, 3),
    UNARY(expm1, 3), UNARY(log, 3), UNARY(log2, 3), UNARY(log10, 3), UNARY(log1p, 3), UNARY(sin, 4),
    UNARY(cos, 4), UNARY(tan, 4), UNARY(asin, 4), UNARY(acos, 4), UNARY(atan, 4), UNARY(sinh, 6),
    UNARY(cosh, 6), UNARY(tanh, 3), UNARY(erf, 3), UNARY(erfc, 5),
    UNARY(lgamma, 6, 1),  // Near its roots only the absolute error is small.
    {"neg", Prim::neg, [](Real x, Real) { return -x; }, 0},
    {"round", Prim::round, [](Real x, Real) { return std::nearbyint(x); }, 0},
    {"sigmoid", Prim::sigmoid, [](Real x, Real) { return sigmoid(x); }, 4},
};
const Function kBinary[] = {
    BINARY(add, 1, a + b), BINARY(sub, 1, a - b), BINARY(mul, 1, a * b), BINARY(div, 1, a / b),
    BINARY(fmod, 0, std::fmod(a, b)), BINARY(pow, 4, std::pow(a, b)),
    BINARY(atan2, 4, std::atan2(a, b)),
    BINARY(max, 0, std::isnan(a) || a > b ? a : b), BINARY(min, 0, std::isnan(a) || a < b ? a : b),
    BINARY(eq, 0, a == b), BINARY(ne, 0, a != b), BINARY(lt, 0, a < b), BINARY(le, 0, a <= b),
};
// clang-format on

template <class T>
void check_function(const Function& function, const std::vector<T>& a, const std::vector<T>& b,
                    Device device) {
  const Array first = array_of(a, device);
  const Array second = array_of(b, device);
  std::vector<const Array*> arrays = {&first, &second};
  arrays.resize(b.empty() ? 1 : 2);
  const std::vector<T> got = values_of<T>(apply(function.prim, arrays, dtype_of<T>()));
  double worst = 0;
  std::size_t at = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double error =
        error_of<T>(got[i], function.exact(a[i], b.empty() ? 0 : b[i]), function.scale);
    if (error > worst) std::tie(worst, at) = std::pair(error, i);
  }
  INFO(fmt::format("{} on {} of {} and {} gave {}", function.name, device, a[at],
                   b.empty() ? 0 : b[at], got[at]));
  CHECK(worst <= function.ulps);

  // The same bits come out when each value has a vector to itself.
  const Shape rows = {first.numel(), 16};
  const Array first_rows = first.unsqueeze(1).broadcast_to(rows);
  const Array second_rows = (b.empty() ? first : second).unsqueeze(1).broadcast_to(rows);
  arrays = {&first_rows, &second_rows};
  arrays.resize(b.empty() ? 1 : 2);
  const std::vector<T> alone =
      values_of<T>(apply(function.prim, arrays, dtype_of<T>()).select(1, 0));
  CHECK(std::equal(got.begin(), got.end(), alone.begin(), is_same));
}

TEMPLATE_TEST_CASE("float primitives agree with the C library", "", float, double) {
  const Device device = GENERATE(from_range(devices()));
  std::vector<TestType> a = values_to_try<TestType>();
  for (const Function& function : kUnary) check_function<TestType>(function, a, {}, device);

  std::vector<TestType> b = a;
  std::shuffle(b.begin(), b.end(), std::mt19937(2));
  for (const TestType x : special_values<TestType>()) {
    for (const TestType y : special_values<TestType>()) {
      a.push_back(x);
      b.push_back(y);
    }
  }
  for (const Function& function : kBinary) check_function(function, a, b, device);
}

TEMPLATE_TEST_CASE("GELU and its slope agree with their textbook forms", "", float, double) {
  const Device device = GENERATE(from_range(devices()));
  static constexpr Real kRoot = std::numbers::sqrt2_v<Real> * std::numbers::inv_sqrtpi_v<Real>;
  static const auto gate = [](Real x) { return std::tanh(kRoot * (x + 0.044715L * x * x * x)); };
  static const auto cdf = [](Real x) { return std::erfc(-x / std::numbers::sqrt2_v<Real>) / 2; };
  const Function functions[] = {
      {"gelu_tanh", Prim::gelu_tanh, [](Real x, Real) { return x * (1 + gate(x)) / 2; }, 8, 1},
      {"gelu_erf", Prim::gelu_erf, [](Real x, Real) { return x * cdf(x); }, 8, 1},
      {"gelu_erf_slope", Prim::gelu_erf_slope,
       [](Real x, Real) { return cdf(x) + x * std::exp(-x * x / 2) * kRoot / 2; }, 8, 1},
      // 1 - gate cancels, and the slope of the cubic magnifies what is left.
      {"gelu_tanh_slope", Prim::gelu_tanh_slope,
       [](Real x, Real) {
         return (1 + gate(x) + x * (1 - gate(x) * gate(x)) * kRoot * (1 + 3 * 0.044715L * x * x)) /
                2;
       },
       64, 1}};
  std::vector<TestType> values;
  for (int i = -1200; i <= 1200; ++i) values.push_back(static_cast<TestType>(i) / 100);
  for (const Function& function : functions) check_function<TestType>(function, values, {}, device);
}

TEST_CASE("digamma has its known values and poles") {
  const Device device = GENERATE(from_range(devices()));
  using std::numbers::egamma;
  const double at_half = -egamma - 2 * std::numbers::ln2;
  const Array x = array_of<double>({1, 0.5, -0.5, 3, 1e10, 0, -2}, device);
  const std::vector<double> got = values_of<double>(apply(Prim::digamma, {&x}, f64));
  const double wanted[] = {-egamma, at_half, at_half + 2, 1.5 - egamma, std::log(1e10) - 0.5e-10};
  for (std::size_t i = 0; i < std::size(wanted); ++i) CHECK(std::abs(got[i] - wanted[i]) < 1e-14);
  CHECK(got[5] == -kInfinity);
  CHECK(std::isnan(got[6]));
}

TEST_CASE("digamma in f32 agrees with that in f64") {
  const Device device = GENERATE(from_range(devices()));
  const std::vector<float> values = values_to_try<float>();
  const Array x = array_of(values, device);
  const Array wide = cast(x, f64);
  const std::vector<float> got = values_of<float>(apply(Prim::digamma, {&x}, f32));
  const std::vector<double> wanted = values_of<double>(apply(Prim::digamma, {&wide}, f64));
  double worst = 0;
  for (std::size_t i = 0; i < got.size(); ++i)
    worst = std::max(worst, error_of(got[i], wanted[i], 1.0F));
  CHECK(worst <= 2);
}

TEST_CASE("narrow integers give the low bits of the result in i64") {
  const Device device = GENERATE(from_range(devices()));
  const DType dtype = GENERATE(i32, i16, i8, u8);
  std::mt19937_64 engine(3);
  std::vector<int64_t> any(1000), small(1000);
  for (int64_t& value : any) value = static_cast<int64_t>(engine());
  for (int64_t& value : small) value = static_cast<int64_t>(engine() % 80) - 8;
  const Array a = cast(array_of(any, device), dtype);
  const Array b = cast(array_of(small, device), dtype);
  for (const Prim prim : {Prim::add, Prim::sub, Prim::mul, Prim::bit_and, Prim::bit_or,
                          Prim::bit_xor, Prim::shift_left, Prim::shift_right}) {
    CAPTURE(dtype, prim);
    CHECK((values_of<int64_t>(apply(prim, {&a, &b}, dtype)) ==
           values_of<int64_t>(cast(apply(prim, {&a, &b}, i64), dtype))));
  }
}

TEST_CASE("steps in registers and loops between them write nothing beyond a result") {
  const Device device = GENERATE(from_range(devices()));
  const int64_t count = GENERATE(8, 21, 40, 128, 203);
  const Array x = filled({count + 32}, 1, f32, device),
              holds = filled(x.shape(), 1, boolean, device);
  const Array part = x.narrow(0, 0, count), holds_part = holds.narrow(0, 0, count);
  evaluate({&part, &holds_part}, {&part}, {}, f32, [](const expr::Exprs& in) -> expr::Exprs {
    const expr::Expr is_small = (in[0] < 0) & (in[0] > -1);
    return {where(is_small, 0, in[0] * 2) + in[0], is_small};
  });
  std::vector<float> wanted(count, 3);
  std::vector<int> truths(count, 0);
  wanted.resize(count + 32, 1);
  truths.resize(count + 32, 1);
  CHECK((values_of<float>(x) == wanted));
  CHECK((values_of<int>(holds) == truths));
}

TEST_CASE("a comparison serves selections and a result of bools at once") {
  const Device device = GENERATE(from_range(devices()));
  const std::vector<float> values = values_to_try<float>();
  const Array x = array_of(values, device);
  const Array chosen(x.shape(), f32, device);
  const Array holds(x.shape(), boolean, device);
  evaluate({&chosen, &holds}, {&x}, {}, f32, [](const expr::Exprs& in) -> expr::Exprs {
    const expr::Expr is_inside = ((in[0] > -1) & (in[0] <= 2)) | isnan(in[0]);
    return {where(is_inside, 7, in[0]), is_inside};
  });
  std::vector<float> wanted = values;
  std::vector<int> truths;
  for (float& value : wanted) {
    truths.push_back((value > -1 && value <= 2) || std::isnan(value) ? 1 : 0);
    if (truths.back() == 1) value = 7;
  }
  CHECK((values_of<float>(chosen) == wanted));
  CHECK((values_of<int>(holds) == truths));
}

TEST_CASE("tests of a sign and clamps keep their rules for zeros and NaN") {
  const Device device = GENERATE(from_range(devices()));
  std::vector<float> values = values_to_try<float>();
  values.insert(values.end(), {0.0F, -0.0F, NAN});
  const Array x = array_of(values, device);
  const Array signs(x.shape(), f32, device);
  const Array clamped(x.shape(), f32, device);
  evaluate({&signs, &clamped}, {&x}, {}, f32, [](const expr::Exprs& in) -> expr::Exprs {
    const expr::Expr zero = in[0].graph().constant(0, f32);
    return {where(in[0] < 0, 1, zero) + where(in[0] > 0, 2, zero) + where(in[0] <= 0, 4, zero) +
                where(in[0] >= 0, 8, zero),
            min(max(in[0], -1), 2)};
  });
  const std::vector<float> found_signs = values_of<float>(signs);
  const std::vector<float> found = values_of<float>(clamped);
  int wrong = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const float value = values[i];
    const bool is_right = std::isnan(value) ? found_signs[i] == 0 && std::isnan(found[i])
                                            : found_signs[i] == (value < 0   ? 5
                                                                 : value > 0 ? 10
                                                                             : 12) &&
                                                  found[i] == std::clamp(value, -1.0F, 2.0F);
    wrong += is_right ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("integer primitives wrap, and stay defined at their edges") {
  const Device device = GENERATE(from_range(devices()));
  const Array a = array_of<int64_t>({-7, kLowest, -1, 3, 2, (int64_t{1} << 53) + 1}, device);
  const Array b = array_of<int64_t>({2, -1, -3, 64, -1, 1}, device);
  const int64_t big = (int64_t{1} << 53) + 1;
  const std::pair<Prim, std::vector<int64_t>> cases[] = {
      {Prim::add, {-5, ~kLowest, -4, 67, 1, big + 1}},
      {Prim::sub, {-9, kLowest + 1, 2, -61, 3, big - 1}},
      {Prim::mul, {-14, kLowest, 3, 192, -2, big}},
      {Prim::div, {-3, kLowest, 0, 0, -2, big}},
      {Prim::fmod, {-1, 0, -1, 3, 0, 0}},
      {Prim::pow, {49, 0, -1, 8733086111712066817, 0, big}},
      {Prim::max, {2, -1, -1, 64, 2, big}},
      {Prim::min, {-7, kLowest, -3, 3, -1, 1}},
      {Prim::le, {1, 1, 0, 1, 0, 0}},
      {Prim::bit_and, {0, kLowest, -3, 0, 2, 1}},
      {Prim::bit_or, {-5, -1, -1, 67, -1, big}},
      {Prim::bit_xor, {-5, ~kLowest, 2, 67, -3, big - 1}},
      {Prim::shift_left, {-28, 0, 0, 0, 0, big * 2}},
      {Prim::shift_right, {-2, -1, -1, 0, 0, big / 2}}};
  for (const auto& [prim, wanted] : cases)
    CHECK(values_of<int64_t>(apply(prim, {&a, &b}, i64)) == wanted);
  CHECK(values_of<int64_t>(apply(Prim::abs, {&a}, i64)) ==
        std::vector<int64_t>{7, kLowest, 1, 3, 2, big});
  CHECK(values_of<int64_t>(apply(Prim::neg, {&a}, i64)) ==
        std::vector<int64_t>{7, kLowest, 1, -3, -2, -big});
  CHECK_NOTHROW(throw_if_faulted());

  const Array zeros = filled(a.shape(), 0, i64, device);
  CHECK(values_of<int64_t>(apply(Prim::div, {&a, &zeros}, i64)) == std::vector<int64_t>(6));
  CHECK_THROWS_WITH(throw_if_faulted(), Mentions("zero"));
}

TEST_CASE("bool primitives follow their truth tables") {
  const Device device = GENERATE(from_range(devices()));
  const Array a = cast(array_of<float>({0, 0, NAN, -0.5}, device), boolean);
  const Array b = cast(array_of<int64_t>({0, 256, 0, kLowest}, device), boolean);
  const std::pair<Prim, std::vector<int>> cases[] = {
      {Prim::bit_and, {0, 0, 0, 1}}, {Prim::bit_or, {0, 1, 1, 1}}, {Prim::bit_xor, {0, 1, 1, 0}},
      {Prim::eq, {1, 0, 0, 1}},      {Prim::lt, {0, 1, 0, 0}},     {Prim::le, {1, 1, 0, 1}}};
  for (const auto& [prim, wanted] : cases)
    CHECK(values_of<int>(apply(prim, {&a, &b}, boolean)) == wanted);
}

TEST_CASE("16-bit floats widen exactly, and round to the nearest, ties to even") {
  const Device device = GENERATE(from_range(devices()));
  const DType dtype = GENERATE(f16, bf16);
  const int fraction_bits = dtype == f16 ? 10 : 7;
  const int bias = dtype == f16 ? 15 : 127;
  const int infinity = (2 * bias + 1) << fraction_bits;
  const auto value_of = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  };

  std::vector<float> values = {INFINITY, -INFINITY};
  std::vector<std::uint16_t> wanted = {std::uint16_t(infinity), std::uint16_t(infinity | 0x8000)};
  std::vector<float> widened = values;
  for (int bits = 0; bits < infinity; ++bits) {
    const auto tie = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    values.insert(values.end(), {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, INFINITY)});
    for (const int rounded : {bits, bits + bits % 2, bits + 1}) {
      wanted.push_back(rounded);
      widened.push_back(rounded == infinity ? INFINITY : static_cast<float>(value_of(rounded)));
    }
  }
  const Array narrowed = cast(array_of(values, device), dtype);
  std::vector<std::uint16_t> got(values.size());
  download(got.data(), narrowed);
  CHECK((got == wanted));
  CHECK((values_of<float>(narrowed) == widened));

  const Array nans = array_of<float>(
      {NAN, std::bit_cast<float>(0x7FFFFFFF), std::bit_cast<float>(0x7F800001)}, device);
  for (const float value : values_of<float>(cast(nans, dtype))) CHECK(std::isnan(value));
}

TEST_CASE("casts truncate floats and wrap integers") {
  const Device device = GENERATE(from_range(devices()));
  const Array x = array_of<double>({-1.9, 2.9, 200, 257}, device);
  const Array out({4}, f32, device);
  evaluate({&out}, {&x}, {}, f64,
           [](const Exprs& in) -> Exprs { return {cast(cast(in[0], i64), i8)}; });
  CHECK(values_of<float>(out) == std::vector<float>{-1, 2, -56, 1});
  evaluate({&out}, {&x}, {}, f64, [](const Exprs& in) -> Exprs { return {cast(in[0], bf16)}; });
  CHECK(values_of<float>(out) == std::vector<float>{-1.8984375, 2.90625, 200, 256});
}

// The vectors that Salmon et al. publish for Philox4x32-10.
TEST_CASE("uniform gives Philox's known answers") {
  const Device device = GENERATE(from_range(devices()));
  const Array seeds = array_of<int64_t>({0, -1, 0x299F31D0'A4093822}, device);
  const Array streams = array_of<int64_t>({0, -1, 0x03707344'13198A2E}, device);
  const Array positions = array_of<int64_t>({0, -1, int64_t(0x85A308D3'243F6A88)}, device);
  const std::uint64_t words[] = {0x6627E8D5'E169C58D, 0x408F276D'41C83B0E, 0xD16CFE09'94FDCCEB};
  const Array narrow({3}, f32, device);
  const Array wide({3}, f64, device);
  evaluate({&narrow, &wide}, {&seeds, &streams, &positions}, {}, i64, [](const Exprs& in) -> Exprs {
    return {uniform(in[0], in[1], in[2], f32), uniform(in[0], in[1], in[2], f64)};
  });
  for (int i = 0; i < 3; ++i) {
    CHECK(values_of<double>(narrow)[i] == std::ldexp(words[i] >> 40, -24));
    CHECK(values_of<double>(wide)[i] == std::ldexp(words[i] >> 11, -53));
  }
}

}  // namespace
}  // namespace tessera::test
