// `verify` is the judge of all ops, so here it is shown ops that are wrong on purpose.
#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>

#include "src/array/elementwise.h"
#include "src/cli/commands.h"
#include "src/verify/placements.h"
#include "strategies/catalog.h"
#include "tests/support/files.h"
#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

using expr::Exprs;

void same_shape(const Arguments& /*args*/, Rule& rule) {
  rule.output(rule.inputs[0]->shape, rule.inputs[0]->dtype);
  rule.broadcast_factors();
}

// A rule whose split merges summaries of this size.
RuleFunction merging(std::int64_t summary_bytes) {
  return [=](const Arguments& /*args*/, Rule& rule) {
    rule.output({1}, f32);
    rule.factor("row", rule.inputs[0]->numel()).input(0, 0).summarizes(summary_bytes);
  };
}

void local_total(const Arguments& /*args*/, LocalCall& call) {
  reduce_into(call.output(), call.input("input"), Reduce::sum);
}

void square(const Arguments& /*args*/, LocalCall& call) {
  evaluate({&call.output()}, {&call.input("input")}, {}, call.output().dtype(),
           [](const Exprs& in) -> Exprs { return {in[0] * in[0]}; });
}

void scale(LocalCall& call, double factor) {
  evaluate({&call.output()}, {&call.input("input")}, {factor}, f32,
           [](const Exprs& in) -> Exprs { return {in[0] * in[1]}; });
}

void add_op(const std::string& name, RuleFunction rule, Implementation implementation) {
  declare(name + "(Tensor input) -> Tensor", "", std::move(rule));
  implement(name, std::move(implementation));
}

const bool declared = [] {
  // The kernel forgets to merge, but the split looks so dear that it is never the cheapest.
  add_op("total_unmerged", merging(1 << 30), {.kernel = local_total});
  add_op("total_that_one_rank_leaves", merging(1),
         {.kernel = [](const Arguments& args, LocalCall& call) {
           local_total(args, call);
           if (!call.merges()) return;
           require(rank() != world_size() - 1, "this rank gives up");
           reduce_into(call.output().unsqueeze(0), call.gather(call.output()), Reduce::sum);
         }});
  add_op("square_as_if_linear",
         [](const Arguments& args, Rule& rule) {
           same_shape(args, rule);
           rule.passes(Partial(), {0});
         },
         {.kernel = square});
  add_op("negation_as_if_monotonic",
         [](const Arguments& args, Rule& rule) {
           same_shape(args, rule);
           rule.passes(Partial(Reduce::min), {0});
         },
         {.kernel = [](const Arguments& /*args*/, LocalCall& call) { scale(call, -1); }});
  add_op("square_with_half_the_slope", same_shape,
         {.kernel = square,
          .gradient = [](const Arguments& /*args*/,
                         Backward& node) { node.set("input", node.grad() * node.saved("input")); },
          .saves = {"input"}});
  add_op("copy_that_drifts", same_shape, {.kernel = [](const Arguments& /*args*/, LocalCall& call) {
           scale(call, 1 + 1e-6 * rank());
         }});
  return true;
}();

constexpr std::string_view kRight =
    R"({"id":"right","op":"neg","args":{"input":{"values":[1,2]}},"expect":[{"values":[-1,-2]}]})";

cli::VerifyResult verify_text(std::string_view text, bool every_candidate = false) {
  const Scratch scratch;
  return cli::verify(
      {.files = {scratch.write("cases.jsonl", text)}, .every_candidate = every_candidate});
}

// What `verify` says of a case, or nothing if it passes. A right case must pass after it.
std::string failure_of(const std::string& body, bool every_candidate = false) {
  const cli::VerifyResult result =
      verify_text(fmt::format("{{\"id\":\"a+b\",{}}}\n{}", body, kRight), every_candidate);
  REQUIRE(result.passed + result.failures.size() == 2);
  REQUIRE(result.passed >= 1);
  return result.failures.empty() ? "" : result.failures[0];
}

std::string call_of(std::string_view op) {
  return fmt::format(R"("op":"{}","args":{{"input":"f32[64]"}})", op);
}

TEST_CASE("a wrong answer names the case, the element, the placements and a command") {
  const std::string failure = failure_of(
      R"("op":"neg","args":{"input":{"values":[[1,2]]}},"expect":[{"values":[[-1,2]]}])");
  CHECK_THAT(failure, Mentions("FAILED a+b") && Mentions("cases.jsonl:1") &&
                          Mentions("output at [0,1] is -2.0, but should be 2.0") &&
                          Mentions("with input = f32[1,2]:") && Mentions(R"(--only '^a\+b$')"));
}

TEST_CASE("what cannot be checked is a failure") {
  CHECK_THAT(failure_of(call_of("softmux") + R"(,"error":true)"),
             Mentions("did you mean 'softmax'"));
  CHECK_THAT(failure_of(R"("op":"neg","args":{"inpt":"f32[2]"},"error":true)"),
             Mentions("did you mean 'input'"));
  CHECK_THAT(failure_of(R"("op":"neg","args":{"input":{"tensor":"t1"}})"),
             Mentions("cases.safetensors"));
  CHECK_THAT(failure_of(R"("op":"neg","args":{"input":{"values":[[1],[2,3]]}})"),
             Mentions("a list of 1"));
  CHECK_THAT(failure_of(call_of("neg") + R"(,"error":true)"), Mentions("should be refused"));
  CHECK_THAT(failure_of(call_of("neg") + R"(,"expect":["f64[64]"])"),
             Mentions("should be f64[64]"));
}

TEST_CASE("NaN and infinities match only themselves") {
  const auto failure = [](std::string_view input, std::string_view expected) {
    return failure_of(fmt::format(
        R"("op":"neg","args":{{"input":{{"values":{}}}}},"expect":[{{"values":{}}}],"rtol":9,"atol":9)",
        input, expected));
  };
  CHECK(failure(R"(["nan","inf",0])", R"(["nan","-inf",0])").empty());
  CHECK_THAT(failure(R"("nan")", "1"), Mentions("nan, but"));
  CHECK_THAT(failure("1", R"("nan")"), Mentions("should be nan"));
  CHECK_THAT(failure("1", R"("inf")"), Mentions("should be inf"));
}

TEST_CASE("a wrong gradient is caught by finite differences") {
  CHECK(failure_of(call_of("square_with_half_the_slope")).empty());
  CHECK_THAT(failure_of(call_of("square_with_half_the_slope") + R"(,"grad":{})"),
             Mentions("finite differences"));
}

TEST_CASE("faults that only several ranks can have are caught") {
  if (world_size() == 1) return;
  CHECK_THAT(failure_of(call_of("square_as_if_linear")), Mentions("with input = f32[64]:P"));
  CHECK_THAT(failure_of(call_of("negation_as_if_monotonic")), Mentions(":P(min)"));
  CHECK_THAT(failure_of(call_of("copy_that_drifts")),
             Mentions("replicas do not hold the same bits"));
}

TEST_CASE("a wrong rule that never wins is caught by forcing every candidate") {
  if (world_size() == 1) return;
  CHECK(failure_of(call_of("total_unmerged")).empty());
  CHECK_THAT(failure_of(call_of("total_unmerged"), true),
             Mentions("forcing total_unmerged: split row") && Mentions("--every-candidate"));
}

TEST_CASE("a rank that leaves a collective does not stop the run") {
  if (world_size() == 1) return;
  CHECK_THAT(failure_of(call_of("total_that_one_rank_leaves"), true),
             Mentions("this rank gives up"));
}

TEST_CASE("case files are read as people save them, and mistakes name their line") {
  CHECK(verify_text(fmt::format("\xEF\xBB\xBF\r\n{0}\r\n  \r\n\n{0}", kRight)).passed == 2);
  const auto with_line = [](std::string_view line) {
    verify_text(fmt::format("{}\n\n{}\n", kRight, line));
  };
  CHECK_THROWS_WITH(with_line(R"({"id":"x",)"), Mentions("cases.jsonl:3: bad JSON"));
  CHECK_THROWS_WITH(with_line("[1]"), Mentions("cases.jsonl:3: this should be an object"));
  CHECK_THROWS_WITH(with_line(R"({"id":"x","args":{}})"), Mentions(":3: 'op' is missing"));
  CHECK_THROWS_WITH(with_line(R"({"id":"x","expct":[]})"), Mentions("did you mean 'expect'"));
  CHECK_THROWS_WITH(verify_text("\n"), Mentions("holds no case"));
}

TEST_CASE("pending parts are spread over the ranks and combine exactly") {
  const DType dtype = GENERATE(from_range(std::begin(kDTypes), std::end(kDTypes)));
  const Tensor plain =
      is_floating(dtype)
          ? cat({Arbitrary(1).normal({200}, f64), tensor({0.0, 6e4, 1e-7, HUGE_VAL})}).to(dtype)
          : (arange(-300, 300) * (arange(600) % 2)).to(dtype);
  const verify::Values whole = verify::read_values(plain);
  for (const Mesh& mesh : all_meshes()) {
    verify::Dice dice(0);
    for (const verify::Layouts& layouts : verify::layouts_to_try(mesh, {whole}, 20, dice)) {
      CAPTURE(dtype, mesh, layouts[0]);
      const Tensor placed = verify::place(whole, layouts[0], mesh.device());
      CHECK_SAME(placed, plain);
      if (world_size() == 1 || !layouts[0].pending() || !layouts[0].splits().empty()) continue;
      const std::vector<double> part = to_local(placed).to_vector<double>();
      CHECK(part != plain.to_vector<double>());
      CHECK(part != std::vector<double>(part.size()));
    }
  }
}

TEST_CASE("each input is tried sharded on each dimension, evenly and not, and pending") {
  const Mesh mesh = Mesh::imagined({{"a", 2}, {"b", 2}});
  verify::Dice dice(0);
  const auto trials = verify::layouts_to_try(mesh, {{{8, 9}}, {{9}}}, 0, dice);
  std::string tried;
  for (const verify::Layouts& layouts : trials)
    tried += fmt::format(" {} {} |", layouts[0], layouts[1]);
  for (const char* wanted :
       {" R,R R,R ", " S0,S0 R,R ", " S1,S1 R,R ", " R,R S0,S0 ", " S1,S1 S0,S0 ", " P,P R,R ",
        " R,R P,P ", " P,P P,P ", " S0@1[", " S1@1["}) {
    CHECK_THAT(tried, Mentions(wanted));
  }
}

}  // namespace
}  // namespace tessera::test
