#pragma once

#include <tessera/extend/arguments.h>

#include <array>

namespace tessera {

// The argument `name`, which is one number for both the height and the width, or one for each.
std::array<std::int64_t, 2> height_and_width(const Arguments& args, std::string_view name);

}  // namespace tessera
