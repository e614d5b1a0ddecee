#include "src/cpu/tile_program.h"

#include <tessera/error.h>

#include <algorithm>

namespace tessera::cpu {
namespace {

using expr::Node;
using expr::Prim;
using Kind = Instruction::Kind;

Kind kind_of(Prim prim) {
  switch (prim) {
    case Prim::load:
      return Kind::load;
    case Prim::index:
      return Kind::index;
    case Prim::cast:
      return Kind::cast;
    case Prim::scalar:
      return Kind::scalar;
    case Prim::constant:
      return Kind::constant;
    default:
      return Kind::step;
  }
}

bool is_source(Kind kind) { return kind == Kind::load || kind == Kind::index; }
bool has_arguments(Kind kind) { return kind == Kind::step || kind == Kind::cast; }

class Lowering {
 public:
  Lowering(const expr::Program& program, TileProgram& lowered)
      : nodes_(program.nodes()), lowered_(lowered), facts_(nodes_.size()) {
    for (std::size_t id = 0; id < nodes_.size(); ++id) {
      facts_[id].varies = is_source(kind_of(nodes_[id].prim));
      for (const int arg : nodes_[id].args) {
        if (arg < 0) continue;
        ++facts_[arg].uses;
        facts_[id].varies |= facts_[arg].varies;
      }
    }
    for (const expr::Result& result : program.results()) {
      ++facts_[result.node].uses;
      facts_[result.node].is_result = true;
    }

    // Sources wait for their first use, and products for the sums that may take them in.
    for (int id = 0; id < std::ssize(nodes_); ++id) {
      if (!is_source(kind_of(nodes_[id].prim)) && !is_lone_product(id)) emit(id);
    }
    for (const expr::Result& result : program.results())
      add_result(result, program.results().size());
    assign_room();
  }

 private:
  struct Facts {
    int uses = 0;
    bool varies = false;
    bool is_result = false;
    int position = -1;  // In the prologue or the body.
    int last_use = 0;
  };

  bool is_lone_product(int id) const {
    return nodes_[id].prim == Prim::mul && is_floating(nodes_[id].type) && facts_[id].varies &&
           facts_[id].uses == 1 && !facts_[id].is_result;
  }

  void choose_step(const Node& node, Instruction& instruction) const {
    const auto [a, b, c] = node.args;
    const bool subtracts = node.prim == Prim::sub;
    if ((subtracts || node.prim == Prim::add) && (is_lone_product(a) || is_lone_product(b))) {
      const bool is_first = is_lone_product(a);
      const Node& product = nodes_[is_first ? a : b];
      instruction.args = {product.args[0], product.args[1], is_first ? b : a};
      instruction.step = step_for(!subtracts ? Fused::product_plus
                                  : is_first ? Fused::product_minus
                                             : Fused::minus_product,
                                  node.type);
      return;
    }
    const bool compares = node.prim >= Prim::eq && node.prim <= Prim::le;
    instruction.step = step_for(node.prim, compares ? nodes_[a].type : node.type);
    require(instruction.step != nullptr, "a pointwise program applies primitive {} to {}",
            static_cast<int>(node.prim), node.type);
  }

  void emit(int id) {
    if (facts_[id].position >= 0) return;
    const Node& node = nodes_[id];
    Instruction instruction{.kind = kind_of(node.prim),
                            .type = node.type,
                            .stored = node.stored,
                            .node = id,
                            .slot = node.slot,
                            .value = node.value};
    if (has_arguments(instruction.kind)) {
      for (int i = 0; i < 3; ++i) instruction.args[i] = node.args[node.args[i] < 0 ? 0 : i];
      instruction.from = nodes_[node.args[0]].type;
      if (instruction.kind == Kind::step) choose_step(node, instruction);
      for (const int arg : instruction.args) emit(arg);
    } else if (is_source(instruction.kind)) {
      lowered_.cost += node.stored != node.type || instruction.kind == Kind::index ? 1 : 0;
      instruction.slot = static_cast<int>(lowered_.sources.size());
      lowered_.sources.push_back({.is_load = instruction.kind == Kind::load, .slot = node.slot});
    }

    std::vector<Instruction>& list = facts_[id].varies ? lowered_.body : lowered_.prologue;
    facts_[id].position = static_cast<int>(list.size());
    list.push_back(instruction);
    if (!facts_[id].varies || !has_arguments(instruction.kind)) return;
    for (const int arg : instruction.args) facts_[arg].last_use = facts_[id].position;
    lowered_.cost +=
        node.prim >= Prim::sqrt || node.prim == Prim::pow || node.prim == Prim::uniform ? 8 : 1;
  }

  void add_result(const expr::Result& result, std::size_t result_count) {
    emit(result.node);
    const Facts& facts = facts_[result.node];
    const DType type = nodes_[result.node].type;
    if (facts.varies) {
      Instruction& maker = lowered_.body[facts.position];
      if (type == result.stored) maker.result = static_cast<int>(lowered_.results.size());
      maker.copies = result_count > 1;
    }
    lowered_.results.push_back({result.node, type, facts.position});
  }

  // Temporaries share room, which keeps a long program in the first-level cache. A source keeps its
  // own, where a broadcast tile survives from one use to the next.
  void assign_room() {
    for (Instruction& instruction : lowered_.prologue) {
      instruction.room = lowered_.prologue_room;
      lowered_.prologue_room += size_of(instruction.type);
    }
    std::vector<const Instruction*> tenants;
    for (int position = 0; position < std::ssize(lowered_.body); ++position) {
      Instruction& instruction = lowered_.body[position];
      const auto vacated =
          std::find_if(tenants.begin(), tenants.end(), [&](const Instruction* old) {
            return size_of(old->type) == size_of(instruction.type) &&
                   facts_[old->node].last_use < position;
          });
      if (is_source(instruction.kind) || vacated == tenants.end()) {
        instruction.room = lowered_.body_room;
        lowered_.body_room += size_of(instruction.type);
      } else {
        instruction.room = (*vacated)->room;
        tenants.erase(vacated);
      }
      if (is_source(instruction.kind)) {
        lowered_.sources[instruction.slot].last_use =
            std::max(position, facts_[instruction.node].last_use);
      } else if (!facts_[instruction.node].is_result) {
        tenants.push_back(&instruction);
      }
    }
  }

  const std::vector<Node>& nodes_;
  TileProgram& lowered_;
  std::vector<Facts> facts_;
};

std::unique_ptr<const TileProgram> lower_root(const expr::Program& program) {
  const std::vector<Node>& nodes = program.nodes();
  const Node& square = nodes[program.results()[0].node];
  if (square.prim != Prim::mul || square.args[0] != square.args[1]) return nullptr;
  const Node& wide = nodes[square.args[0]];
  if (wide.prim != Prim::cast || wide.type != f64 || nodes[wide.args[0]].type != f32)
    return nullptr;
  const int root = wide.args[0];
  return std::make_unique<TileProgram>(
      expr::Program({nodes.begin(), nodes.begin() + root + 1}, {{root, f32}}));
}

}  // namespace

TileProgram::TileProgram(const expr::Program& program)
    : node_count(static_cast<int>(program.nodes().size())) {
  const Lowering lowering(program, *this);
  if (results.size() == 1) root = lower_root(program);
}

}  // namespace tessera::cpu
