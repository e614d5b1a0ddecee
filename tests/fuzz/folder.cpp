#include "tests/fuzz/folder.h"

#include <algorithm>
#include <cstdio>

namespace tessera::fuzz {

std::string_view take_part(std::string_view& input) {
  constexpr std::string_view kDivider = "\n====\n";
  const std::string_view part = input.substr(0, input.find(kDivider));
  input.remove_prefix(std::min(part.size() + kDivider.size(), input.size()));
  return part;
}

void write_parts(const test::Scratch& folder, std::initializer_list<std::string_view> names,
                 std::string_view input) {
  for (const std::string_view name : names) {
    std::string bytes(take_part(input));
    if (name.ends_with(".safetensors") && bytes.starts_with('{')) {
      const std::uint64_t length = std::min(bytes.find('\n'), bytes.size() - 1) + 1;
      bytes.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
    }
    std::remove(folder.path(name).c_str());
    if (!bytes.empty()) folder.write(name, bytes);
  }
}

}  // namespace tessera::fuzz
