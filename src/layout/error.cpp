#include <tessera/error.h>

void tessera::detail::throw_formatted(fmt::string_view format, fmt::format_args args) {
  throw Error(fmt::vformat(format, args));
}
