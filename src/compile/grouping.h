#pragma once

#include <string_view>

#include "src/compile/graph.h"
#include "src/expr/program.h"

namespace tessera::compiler {

// What an operation can be in a group.
enum class Role : std::uint8_t {
  none,
  pointwise,
  piece,      // Views of evenly spaced neighbours: its readers load them from the base.
  cat,        // Ends a group, which stores each operand in its place.
  reduction,  // Ends a group, which then stores nothing else.
};

Role role_of(const Graph& graph, const Operation& operation);

bool reads_positions(const expr::Program& program);

// The elements of a value that a group walks: they begin at `start`, which has an entry for each of
// the group's dimensions, and is 0 wherever the value is broadcast.
struct Access {
  int value;
  Dims start;

  bool operator==(const Access&) const = default;
};

// What `operation` reads of an operand to give `result`. For a `cat` and a reduction that is all of
// it.
Access operand_access(const Graph& graph, const Operation& operation, int operand,
                      const Access& result);

// Operations that run as one pass over a domain, or one operation alone.
struct Group {
  // The lead, if there is one, and then the members.
  std::vector<int> with_lead() const;

  // In order.
  std::vector<int> members;
  // The shape and the layout that are walked. Null if the group can take no others.
  Spec domain = {};
  // The strides of what it stores, as on one rank.
  Dims order = {};
  // What others read or hold.
  std::vector<int> outputs = {};
  // Why it is not part of the group that reads it, or of any.
  std::string_view reason = {};
  // The product or convolution that it takes block by block, which is not a member; or -1.
  int lead = -1;
};

// Every operation is in one group, and a group comes after those whose results it reads.
std::vector<Group> form_groups(const Graph& graph);

}  // namespace tessera::compiler
