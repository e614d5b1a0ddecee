#pragma once

#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>
#include <tessera/extend/op.h>
#include <tessera/extend/rule.h>

namespace tessera {

/// Fills this rank's part of the results. For scratch memory, make an `Array`.
using KernelFunction = std::function<void(const Arguments& args, LocalCall& call)>;

/// All that there is to say of a user's op.
struct OpDefinition {
  /// With a namespace: `acme::scale(Tensor input, float by=2.0) -> Tensor`. The kernel of an op
  /// that writes to an argument fills the result, which is stored there.
  std::string schema;
  /// Checks the arguments and declares each result with `rule.output`.
  RuleFunction shapes = {};
  /// Declares factors. Without it the op runs replicated.
  RuleFunction sharding = {};
  /// Without a kernel for the device, the op plans and dry-runs, but refuses to compute.
  KernelFunction cpu = {};
  KernelFunction cuda = {};
  /// In place of kernels, for an op whose results are views.
  std::optional<Array> (*view)(const Arguments&, const ViewCall&) = nullptr;
  /// Written with ordinary ops. Without it the results have no history.
  std::function<void(const Arguments& args, Backward& node)> gradient = {};
  /// The names of the arguments and results that the gradient reads, as string literals.
  std::vector<std::string_view> saves = {};
  /// For `tessera ops`: what happens under sharding.
  std::string description = {};
};

/// Adds an op to the registry, from which modes, plans and the CLI take it like any other. Call it
/// once on every rank, before other threads use ops. Throws, saying where and why, if the
/// definition is malformed or the name is taken.
const Op& define_op(OpDefinition definition, CallSite site = CallSite::here());

}  // namespace tessera
