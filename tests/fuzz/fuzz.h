#pragma once

#include <tessera/error.h>

#include <string_view>

namespace tessera::fuzz {

// Each fuzzer defines this. Throwing an `Error` refuses the input; any other failure is a finding.
void read(std::string_view input);

// Checks what must hold once an input is accepted. In here, even an `Error` is a finding.
template <class Function>
void law(std::string_view statement, const Function& holds) noexcept {
  require(holds(), "it is false that {}", statement);
}

// Removes the first line of `text`, and returns it without its newline.
std::string_view take_line(std::string_view& text);

}  // namespace tessera::fuzz
