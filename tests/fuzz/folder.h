#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "tests/support/files.h"

namespace tessera::fuzz {

// Removes the first part of an input that is divided by lines of `====`, and returns it.
std::string_view take_part(std::string_view& input);

// Writes the parts of `input` under `names`, in order. A file whose part is empty is absent.
// A `.safetensors` that starts with `{` gets the length of its first line put before it: a fuzzer
// could hardly change a header and its length at once.
void write_parts(const test::Scratch& folder, std::initializer_list<std::string_view> names,
                 std::string_view input);

}  // namespace tessera::fuzz
