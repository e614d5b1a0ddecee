#include "src/cpu/tile_program.h"

#include <tessera/error.h>

#include <algorithm>
#include <utility>

namespace tessera::cpu {
namespace {

using expr::Node;
using expr::Prim;
using Kind = Instruction::Kind;

bool is_source(Prim prim) { return prim == Prim::load || prim == Prim::index; }

class Lowering {
 public:
  Lowering(const expr::Program& program, TileProgram& lowered)
      : nodes_(program.nodes()),
        lowered_(lowered),
        list_(lowered.instructions),
        facts_(nodes_.size()) {
    for (std::size_t id = 0; id < nodes_.size(); ++id) {
      facts_[id].varies = is_source(nodes_[id].prim);
      for (const int arg : nodes_[id].args) {
        if (arg < 0) continue;
        ++facts_[arg].uses;
        facts_[id].varies |= facts_[arg].varies;
      }
    }
    for (const expr::Result& result : program.results()) {
      facts_[result.node].results.push_back(static_cast<int>(lowered_.results.size()));
      lowered_.results.push_back({result.stored});
    }

    // Sources wait for their first use, and products for the sums that may take them in. A result
    // is stored while it is still in the registers.
    for (int id = 0; id < std::ssize(nodes_); ++id) {
      if (!is_source(nodes_[id].prim) && !is_lone_product(id)) emit(id);
      for (const int result : facts_[id].results) store(id, result);
    }
    lowered_.suits_registers = linked_ >= unlinked_;
    assign_room();
  }

 private:
  struct Facts {
    int uses = 0;
    bool varies = false;
    std::vector<int> results;
    // The instructions that give it as it is stored, and in its compute type.
    int stored = -1;
    int wide = -1;
  };

  bool is_lone_product(int id) const {
    return nodes_[id].prim == Prim::mul && is_floating(nodes_[id].type) && facts_[id].varies &&
           facts_[id].uses == 1 && facts_[id].results.empty();
  }

  int add(const Instruction& instruction) {
    list_.push_back(instruction);
    return static_cast<int>(list_.size()) - 1;
  }

  int add_step(const Instruction& instruction, bool varies, int cost) {
    if (varies) {
      lowered_.cost += cost;
      ++(instruction.step.has_links() ? linked_ : unlinked_);
    }
    return add(instruction);
  }

  int converted(int from, DType dtype, bool varies) {
    if (list_[from].dtype == dtype) return from;
    return add_step({.dtype = dtype,
                     .arity = 1,
                     .args = {from, from, from},
                     .step = conversion_step(dtype, list_[from].dtype)},
                    varies, 1);
  }

  // The step of a node, and the nodes that it reads.
  std::pair<Step, std::array<int, 3>> choose_step(const Node& node) const {
    const auto [a, b, c] = node.args;
    const bool subtracts = node.prim == Prim::sub;
    if ((subtracts || node.prim == Prim::add) && (is_lone_product(a) || is_lone_product(b))) {
      const bool is_first = is_lone_product(a);
      const Node& product = nodes_[is_first ? a : b];
      const Fused fused = !subtracts ? Fused::product_plus
                          : is_first ? Fused::product_minus
                                     : Fused::minus_product;
      return {step_for(fused, node.type), {product.args[0], product.args[1], is_first ? b : a}};
    }
    const bool compares = node.prim >= Prim::eq && node.prim <= Prim::le;
    const Step step = step_for(node.prim, compares ? nodes_[a].type : node.type);
    require(step.loop != nullptr, "a pointwise program applies primitive {} to {}",
            static_cast<int>(node.prim), node.type);
    return {step, node.args};
  }

  int add_computed(const Node& node, bool varies) {
    const auto [step, args] = choose_step(node);
    Instruction instruction{.dtype = node.type, .step = step};
    for (int i = 0; i < 3; ++i) {
      instruction.args[i] = args[i] < 0 ? instruction.args[0] : wide(args[i]);
      instruction.arity += args[i] < 0 ? 0 : 1;
    }
    const bool is_long =
        node.prim >= Prim::sqrt || node.prim == Prim::pow || node.prim == Prim::uniform;
    return add_step(instruction, varies, is_long ? 8 : 1);
  }

  int add_source(const Node& node) {
    const bool is_load = node.prim == Prim::load;
    lowered_.cost += is_load ? 0 : 1;
    lowered_.sources.push_back({.is_load = is_load, .slot = node.slot});
    return add({.kind = is_load ? Kind::load : Kind::index,
                .dtype = node.stored,
                .slot = static_cast<int>(lowered_.sources.size()) - 1});
  }

  int emit(int id) {
    const Node& node = nodes_[id];
    Facts& facts = facts_[id];
    if (facts.stored >= 0) return facts.stored;
    if (is_source(node.prim)) {
      facts.stored = add_source(node);
    } else if (node.prim == Prim::scalar || node.prim == Prim::constant) {
      facts.stored = add({.kind = node.prim == Prim::scalar ? Kind::scalar : Kind::constant,
                          .dtype = node.type,
                          .slot = node.slot,
                          .value = node.value});
    } else if (node.prim == Prim::cast) {
      facts.stored = converted(wide(node.args[0]), node.stored, facts.varies);
    } else {
      facts.stored = add_computed(node, facts.varies);
    }
    return facts.stored;
  }

  int wide(int id) {
    Facts& facts = facts_[id];
    if (facts.wide < 0) facts.wide = converted(emit(id), nodes_[id].type, facts.varies);
    return facts.wide;
  }

  void store(int id, int result) {
    const DType dtype = lowered_.results[result].dtype;
    int from = emit(id);
    if (list_[from].dtype != dtype) from = converted(wide(id), dtype, facts_[id].varies);
    int made_at = add({.kind = Kind::store,
                       .dtype = dtype,
                       .arity = 1,
                       .args = {from, from, from},
                       .result = result});
    if (list_[from].kind == Kind::step && list_[from].result < 0) {
      list_[from].result = result;
      made_at = from;
    }
    lowered_.results[result].made_at = made_at;
  }

  void assign_room() {
    std::vector<int> last_use(list_.size());
    for (int position = 0; position < std::ssize(list_); ++position) {
      for (int i = 0; i < list_[position].arity; ++i) last_use[list_[position].args[i]] = position;
    }
    const auto take = [](std::int64_t& room, DType dtype) {
      return std::exchange(room, room + size_of(dtype));
    };
    std::vector<int> tenants;
    for (int position = 0; position < std::ssize(list_); ++position) {
      Instruction& instruction = list_[position];
      const bool is_read = instruction.kind == Kind::load || instruction.kind == Kind::index;
      const bool has_tile = is_read || instruction.kind == Kind::store;
      instruction.own_room =
          take(has_tile ? lowered_.tile_room : lowered_.strip_room, instruction.dtype);
      if (is_read) lowered_.sources[instruction.slot].last_use = last_use[position];
      if (instruction.kind != Kind::step) continue;

      const auto vacated = std::find_if(tenants.begin(), tenants.end(), [&](int old) {
        return size_of(list_[old].dtype) == size_of(instruction.dtype) && last_use[old] < position;
      });
      if (vacated == tenants.end()) {
        instruction.shared_room = take(lowered_.strip_room, instruction.dtype);
        tenants.push_back(position);
      } else {
        instruction.shared_room = list_[std::exchange(*vacated, position)].shared_room;
      }
    }
  }

  const std::vector<Node>& nodes_;
  TileProgram& lowered_;
  std::vector<Instruction>& list_;
  std::vector<Facts> facts_;
  int linked_ = 0;
  int unlinked_ = 0;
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

TileProgram::TileProgram(const expr::Program& program) {
  const Lowering lowering(program, *this);
  if (results.size() == 1) root = lower_root(program);
}

}  // namespace tessera::cpu
