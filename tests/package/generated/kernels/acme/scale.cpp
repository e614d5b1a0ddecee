#include "acme_ops.h"

namespace ts = tessera;

void acme::describe_scale(ts::OpDefinition& op) {
  op.shapes = [](const ts::Arguments& /*args*/, ts::Rule& rule) {
    rule.output(rule.inputs[0]->shape, ts::f32);
  };
  op.sharding = [](const ts::Arguments& /*args*/, ts::Rule& rule) { rule.broadcast_factors(); };
  op.cpu = [](const ts::Arguments& args, ts::LocalCall& call) {
    const ts::Array& output = call.output();
    copy(output, call.input("input"));
    for (std::int64_t i = 0; i < output.numel(); ++i) output.data<float>()[i] *= args.real("by");
  };
  op.gradient = [](const ts::Arguments& args, ts::Backward& node) {
    node.set(0, scale(node.grad(), {.by = args.real("by")}));
  };
}
