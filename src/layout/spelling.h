#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// The end of an error about a misspelt word: `did you mean 'f32'?`, or the list of valid words if
// none is near.
std::string suggest(std::string_view word, const std::vector<std::string>& valid);

}  // namespace tessera
