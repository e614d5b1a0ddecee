#include <tessera/extend/custom_op.h>

#include "src/dispatch/caller.h"
#include "src/dispatch/plan.h"
#include "src/layout/spelling.h"
#include "strategies/catalog.h"

namespace tessera {
namespace {

void check(const OpDefinition& definition, const Schema& schema) {
  require(schema.name.find("::") != std::string::npos,
          "'{0}' needs a namespace, as in 'my::{0}', so that it cannot clash with Tessera's ops",
          schema.name);
  require(definition.shapes != nullptr, "'{}' needs a `shapes` function", schema.name);
  require(schema.is_view() == (definition.view != nullptr),
          "'{}' needs a `view` function if its schema marks its results as views, and only then",
          schema.name);
  std::vector<std::string> tensors;
  for (int position = 0; position < std::ssize(schema.parameters); ++position) {
    const Parameter& parameter = schema.parameters[position];
    if (parameter.takes_tensors()) tensors.push_back(parameter.name);
    const auto is_stored_there = [&](const Return& result) {
      return result.written_to == position;
    };
    require(!parameter.is_written ||
                std::any_of(schema.returns.begin(), schema.returns.end(), is_stored_there),
            "'{}' writes to '{}', so it needs a result Tensor({}!)", schema.name, parameter.name,
            parameter.alias);
  }
  for (const Return& result : schema.returns) tensors.push_back(result.name);
  for (const std::string_view name : definition.saves) {
    require(std::find(tensors.begin(), tensors.end(), name) != tensors.end(),
            "'{}' saves '{}', which is none of its tensors; {}", schema.name, name,
            suggest(name, tensors));
  }
}

// A dry run has no memory for a user's kernel to touch, so the rule's word is taken for its merges.
void merge_as_planned(const LocalCall& call, Device device) {
  for (int stage = 0; stage < kMergeStages; ++stage) {
    const Array summary({call.plan().chosen.merge_bytes[stage]}, u8, device);
    call.merge(
        summary, [](const Array& /*merged*/, const Array& /*parts*/) {}, stage);
  }
}

KernelFunction by_device(KernelFunction cpu, KernelFunction cuda) {
  return [cpu = std::move(cpu), cuda = std::move(cuda)](const Arguments& args, LocalCall& call) {
    const Device device = call.output_spec().device;
    if (this_process.dry_run) return merge_as_planned(call, device);
    const KernelFunction& kernel = device == Device::cpu ? cpu : cuda;
    require(kernel != nullptr,
            "it has no {0} kernel, so it can be planned and dry-run but not computed: give its "
            "definition a `{0}`",
            device);
    kernel(args, call);
  };
}

}  // namespace

const Op& define_op(OpDefinition definition, CallSite site) {
  return on_behalf_of({"define_op", site}, [&]() -> const Op& {
    const Schema schema = parse_schema(definition.schema);
    check(definition, schema);
    if (definition.description.empty()) {
      definition.description =
          definition.sharding ? "Split by its own rule." : "It runs replicated.";
    }
    declare(
        definition.schema, definition.description,
        [shapes = definition.shapes, sharding = definition.sharding](const Arguments& args,
                                                                     Rule& rule) {
          shapes(args, rule);
          if (sharding) sharding(args, rule);
        },
        site);
    return implement(schema.name,
                     {.kernel = by_device(std::move(definition.cpu), std::move(definition.cuda)),
                      .view = definition.view,
                      .gradient = std::move(definition.gradient),
                      .saves = std::move(definition.saves)});
  });
}

}  // namespace tessera
