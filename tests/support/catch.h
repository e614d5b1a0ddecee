#pragma once

// The one place that knows how Catch2 2 and 3 differ.
#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_all.hpp>
using Catch::Approx;
#else
#include <catch2/catch.hpp>
#endif

#include <tessera/text.h>

#include <string>

namespace tessera::test {

// Matches an exception's message, in CHECK_THROWS_WITH.
inline auto Mentions(const std::string& part) {
#if __has_include(<catch2/catch_all.hpp>)
  return Catch::Matchers::ContainsSubstring(part);
#else
  return Catch::Matchers::Contains(part);
#endif
}

// Runs the test cases that the command line names, and returns the exit status.
int run_tests(int argc, char** argv);

}  // namespace tessera::test

// Failures show Tessera's values in its own notation.
template <class T>
struct Catch::StringMaker<
    T, std::enable_if_t<std::is_class_v<T> && !Catch::is_range<T>::value &&
                        std::is_base_of_v<tessera::detail::TextFormatter, fmt::formatter<T>>>> {
  static std::string convert(const T& value) { return fmt::format("{}", value); }
};
