#include "src/cli/verify/case_file.h"

#include <tessera/ops/views.h>

#include "src/layout/spelling.h"
#include "src/verify/placements.h"

namespace tessera::cli {
namespace {

void check_outline(const Json& json) {
  json.allow_only(
      {"id", "op", "args", "expect", "grad", "error", "check", "rtol", "atol", "src", "wide"});
  json.at("id").text();
  json.at("op").text();
  json.at("args").members();
  if (const Json* expect = json.find("expect")) expect->items();
  if (const Json* grad = json.find("grad")) grad->allow_only({"seed", "expect", "of"});
  if (const Json* error = json.find("error"); error != nullptr && error->flag()) {
    require(json.find("expect") == nullptr && json.find("grad") == nullptr,
            "a call that must be refused has neither 'expect' nor 'grad'");
  }
  for (const char* key : {"rtol", "atol"}) {
    const Json* bound = json.find(key);
    if (bound != nullptr && !(bound->real() >= 0)) bound->refuse("at least 0");
  }
  if (const Json* check = json.find("check")) {
    if (check->text() != "svd" && check->text() != "qr") check->refuse(R"("svd" or "qr")");
    require(check->text() == json.at("op").text(), "the check '{0}' is for the op {0} alone",
            check->text());
  }
}

// `f32[2,3]` is short for a random tensor.
Json described_in_full(const Json& description) {
  if (!description.is_text()) return description;
  const Spec spec = parse_spec(Mesh::imagined({{"0", 1}}), description.text());
  return Json::object({{"shape", spec->shape}, {"dtype", to_string(spec->dtype)}});
}

OperandRange operands_named(const Arguments& arguments, const std::string& name) {
  std::vector<std::string> names;
  for (const Parameter& parameter : arguments.schema().parameters) {
    if (arguments.operand(parameter.name) < 0) continue;
    if (parameter.name == name) return arguments.operands(name);
    names.push_back(parameter.name);
  }
  fail("'grad' names '{}', which is not a tensor of the call; {}", name, suggest(name, names));
}

}  // namespace

CaseFile::CaseFile(std::string path) : path_(std::move(path)), lines_(read_json_lines(path_)) {
  require(!lines_.empty(), "'{}' holds no case", path_);
  for (const JsonLine& line : lines_) at_place(line.place, [&] { check_outline(line.value); });
}

verify::Values CaseFile::tensor(const Json& given, Generator& generator) {
  const Json description = described_in_full(given);
  description.allow_only({"tensor", "values", "shape", "dtype", "low", "high", "permute"});
  Tensor tensor;
  if (const Json* name = description.find("tensor")) {
    if (!stored_) stored_.emplace(path_.substr(0, path_.rfind(".json")) + ".safetensors");
    tensor = stored_->load(name->text(), {}, {.device = Device::cpu});
  } else if (description.find("values") != nullptr) {
    tensor = verify::place(verify::inline_values(description), {}, Device::cpu);
  } else {
    tensor = random_tensor(description, description.at("shape").integers(), generator);
  }
  if (const Json* order = description.find("permute")) tensor = permute(tensor, order->integers());
  return verify::read_input(tensor);
}

verify::Case CaseFile::read(const Json& json) {
  const Invocation call(json.at("op").text(), json.at("args"));
  verify::Case test{call.op(), call.arguments()};
  Generator generator{.seed = hash_bytes(json.at("id").text())};
  for (const Json& operand : call.operands()) test.inputs.push_back(tensor(operand, generator));
  if (const Json* error = json.find("error")) test.must_be_refused = error->flag();
  if (const Json* kind = json.find("check")) test.check = kind->text();
  if (const Json* rtol = json.find("rtol")) test.tolerance.relative = rtol->real();
  if (const Json* atol = json.find("atol")) test.tolerance.absolute = atol->real();
  if (const Json* outputs = json.find("expect")) {
    for (const Json& output : outputs->items()) {
      test.expected.outputs.push_back(tensor(output, generator));
    }
    require(!test.expected.outputs.empty(), "'expect' lists no output");
  }
  if (const Json* grad = json.find("grad")) read_gradients(test, *grad, generator);
  return test;
}

void CaseFile::read_gradients(verify::Case& test, const Json& json, Generator& generator) {
  if (const Json* given = json.find("seed")) {
    for (const Json& seed : given->items()) {
      test.seeds.push_back(seed.is_null() ? std::nullopt : std::optional(tensor(seed, generator)));
    }
  }
  if (const Json* gradients = json.find("expect")) {
    require(!test.seeds.empty(), "'grad' needs a 'seed' to go with its 'expect'");
    test.expected.gradients.resize(test.inputs.size());
    for (const Json& named : gradients->members()) {
      const OperandRange range = operands_named(test.arguments, named.key());
      const std::vector<Json> each = named.is_list() ? named.items() : std::vector{named};
      if (std::ssize(each) != range.count) named.refuse(fmt::format("{} gradients", range.count));
      for (int i = 0; i < range.count; ++i) {
        if (each[i].is_null()) continue;
        test.differentiated.push_back(range.first + i);
        test.expected.gradients[range.first + i] = tensor(each[i], generator);
      }
    }
  } else if (const Json* names = json.find("of")) {
    for (const Json& name : names->items()) {
      const OperandRange range = operands_named(test.arguments, name.text());
      for (int i = 0; i < range.count; ++i) test.differentiated.push_back(range.first + i);
    }
  } else {
    for (int operand = 0; operand < std::ssize(test.inputs); ++operand) {
      if (is_floating(test.inputs[operand].dtype)) test.differentiated.push_back(operand);
    }
  }
  require(!test.differentiated.empty(), "'grad' leaves no tensor to take the gradient of");
}

}  // namespace tessera::cli
