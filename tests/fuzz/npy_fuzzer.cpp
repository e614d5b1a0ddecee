// The input is a .npy file or, if it starts with `{`, one of version 1 from its header on.
#include <tessera/io/npy.h>

#include "tests/fuzz/fuzz.h"
#include "tests/support/files.h"

namespace tessera {

void fuzz::read(std::string_view input) {
  static const test::Scratch scratch;
  std::string bytes;
  if (input.starts_with('{')) {
    const std::size_t length = input.find('\n') + 1;
    bytes = fmt::format("\x93NUMPY\1{}{}{}", '\0', char(length), char(length >> 8));
  }
  const std::string path = scratch.write("array.npy", bytes.append(input));
  const StoredTensor described = describe_npy(path);
  const Tensor tensor = load_npy(path);
  law("an array loads as it is described",
      [&] { return tensor.shape() == described.shape && tensor.dtype() == described.dtype; });
}

}  // namespace tessera
