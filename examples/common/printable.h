#pragma once

#include <string>
#include <string_view>

// Safe for a terminal: control characters and bytes that are not UTF-8 become `\x1b` and the like.
std::string printable(std::string_view bytes);

// Whether the next bytes could change how the last ones print.
bool ends_unfinished(std::string_view bytes);
