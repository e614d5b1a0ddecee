// Every op really aliases as its schema says, with the arguments that tests/cases has for it.
#include <filesystem>
#include <set>

#include "src/cli/verify/case_file.h"
#include "src/verify/replay.h"
#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

using verify::Case;
using verify::read_values;
using verify::Values;

bool has_same_bits(const Tensor& tensor, const Values& values) {
  const Values now = read_values(tensor);
  return now.shape == values.shape && mix_values(0, now) == mix_values(0, values);
}

// One case under one set of layouts.
class Probe {
 public:
  Probe(const Case& test, verify::Trial trial, const Mesh& mesh)
      : test_(test), schema_(test.op.schema()), trial_(std::move(trial)), mesh_(mesh) {}

  void check_as_declared() {
    const std::vector<Tensor> operands = place_all(test_.inputs, trial_);
    std::vector<Values> before;
    for (const Tensor& operand : place_all(test_.inputs, trial_))
      before.push_back(read_values(operand));
    const std::vector<Tensor> results = call(test_, operands);
    for (const Tensor& result : results) expected_.push_back(read_values(result));
    if (!schema_.is_view()) check_are_new(results, operands);

    for (int i = 0; i < std::ssize(operands); ++i) {
      CAPTURE(i);
      const bool is_same = has_same_bits(operands[i], before[i]);
      const bool has_new_version = version_of(operands[i]) != 0;
      REQUIRE((is_same || has_new_version));
      REQUIRE((!has_new_version || test_.arguments.parameter_of(i).is_written));
      REQUIRE(operands[i].layout() == trial_.layouts[i].fitted(operands[i].shape()));
    }
    if (schema_.is_view()) check_are_views(results, operands[0]);
  }

  void check_out(verify::Dice& dice) const {
    std::vector<Tensor> out;
    for (const Values& result : expected_) {
      const Values blank = read_values(ones(result.shape, {result.dtype, trial_.device}));
      const Layout layout =
          trial_.layouts[0].has_mesh() ? random_layout(mesh_, blank, dice) : Layout();
      out.push_back(verify::place(blank, layout, trial_.device));
    }
    check_stores(place_all(test_.inputs, trial_), out);
  }

  // Returns false if the result cannot be stored in the first argument.
  bool check_in_place() const {
    const Values& first = test_.inputs[0];
    const bool fits = first.shape == expected_[0].shape &&
                      (first.dtype == expected_[0].dtype || expected_[0].dtype == boolean);
    if (!fits && !schema_.is_view()) return false;
    const std::vector<Tensor> operands = place_all(test_.inputs, trial_);
    check_stores(operands, {operands[0]});
    return true;
  }

 private:
  // Overwriting them also shows any sharing with what an argument keeps, such as a resolved copy.
  static void check_are_new(const std::vector<Tensor>& results,
                            const std::vector<Tensor>& operands) {
    std::vector<Tensor> others = operands;
    for (const Tensor& result : results) {
      for (const Tensor& other : others) REQUIRE_FALSE(shares_memory(result, other));
      others.push_back(result);
      result.fill_(1);
    }
  }

  // Only sharding and strides can make one a copy, and that refuses writes.
  void check_are_views(const std::vector<Tensor>& results, const Tensor& base) const {
    const bool may_be_copy = !base.layout().is_replicated() || !base.is_contiguous();
    base.fill_(1);
    for (const Tensor& result : results) {
      if (shares_memory(result, base)) {
        REQUIRE(version_of(result) == version_of(base));
        REQUIRE(has_same_bits(result, read_values(ones(result.shape(), {result.dtype()}))));
      } else {
        REQUIRE(may_be_copy);
        REQUIRE_THROWS_WITH(result.fill_(0), Mentions("is a copy"));
      }
    }
  }

  void check_stores(const std::vector<Tensor>& operands, const std::vector<Tensor>& out) const {
    std::vector<Layout> layouts;
    for (const Tensor& target : out) layouts.push_back(target.layout());
    Call call(test_.op);
    call.args = test_.arguments;
    call.operands.append(operands.begin(), operands.end());
    call.out.append(out.begin(), out.end());
    const Tensors results = dispatch(call);
    REQUIRE(results.size() == out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      CAPTURE(i, layouts[i]);
      REQUIRE(&results[i].impl() == &out[i].impl());
      // A view in place changes the shape, and no element.
      REQUIRE((schema_.is_view() || (out[i].layout() == layouts[i] && version_of(out[i]) > 0)));
      REQUIRE_NOTHROW(expect_close("what was stored", read_values(out[i].to(expected_[i].dtype)),
                                   expected_[i], test_.tolerance));
    }
  }

  const Case& test_;
  const Schema& schema_;
  verify::Trial trial_;
  Mesh mesh_;
  std::vector<Values> expected_;
};

// Adds the forms that it could try.
void probe_case(const Case& test, const Mesh& mesh, std::set<std::string>& tried) {
  constexpr int kSharded = 4;
  verify::Dice dice(test.op.schema().hash + tried.size());
  for (int round = 0; round < 2 + kSharded; ++round) {
    verify::Layouts layouts;
    std::string described;
    for (const Values& input : test.inputs) {
      layouts.push_back(round == 0   ? Layout()
                        : round == 1 ? Layout::replicated(mesh)
                                     : random_layout(mesh, input, dice));
      described += to_string(layouts.back()) + ' ';
    }
    CAPTURE(described);
    Probe probe(test, {layouts, mesh.device()}, mesh);
    for (const std::string& form : test.op.forms()) {
      CAPTURE(form);
      if (form == test.op.schema().text) {
        probe.check_as_declared();
      } else if (form[test.op.name().size()] == '(') {
        probe.check_out(dice);
      } else if (!probe.check_in_place()) {
        continue;
      }
      tried.insert(form);
    }
  }
}

TEST_CASE("every form of every op aliases as its schema says, sharded and not") {
  std::set<std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator(CASES_FOLDER)) {
    if (entry.path().extension() == ".jsonl") files.insert(entry.path());
  }
  const Mesh mesh = all_meshes().back();
  std::set<std::string> tried;
  for (const std::string& path : files) {
    cli::CaseFile file(path);
    for (const JsonLine& line : file.lines()) {
      CAPTURE(line.place);
      const Case test = file.read(line.value);
      if (!test.must_be_refused) probe_case(test, mesh, tried);
    }
  }
  for (const Op* op : all_ops()) {
    // Other tests of this program define ops.
    if (op->schema().name.find("::") != std::string::npos) continue;
    for (const std::string& form : op->forms()) {
      CAPTURE(form);
      CHECK(tried.contains(form));
    }
  }
}

}  // namespace
}  // namespace tessera::test
