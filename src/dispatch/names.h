#pragma once

#include <tessera/extend/arguments.h>

namespace tessera {

// The name of an operand: `weight`, or `tensors[2]`.
std::string operand_name(const Arguments& arguments, int operand);

// The name of one of the results of an op: `values`, or `pieces[2]`.
std::string result_name(const Schema& schema, int result);

}  // namespace tessera
