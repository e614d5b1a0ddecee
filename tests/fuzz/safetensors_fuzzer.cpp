// The input is a folder's model.safetensors, then its index, then two files for the index to name.
#include <tessera/io/safetensors.h>

#include <filesystem>

#include "tests/fuzz/folder.h"
#include "tests/fuzz/fuzz.h"

namespace tessera {
namespace {

// An empty folder `in`, beside a file that is larger than any input and must stay out of reach.
struct Surroundings : test::Scratch {
  Surroundings() {
    std::filesystem::create_directory(path("in"));
    fuzz::write_parts(*this, {"a.safetensors"},
                      R"({"x":{"dtype":"U8","shape":[1048576],"data_offsets":[0,1048576]}})"
                      "\n" +
                          std::string(1 << 20, '.'));
  }
};

}  // namespace

void fuzz::read(std::string_view input) {
  static const Surroundings scratch;
  write_parts(scratch,
              {"in/model.safetensors", "in/model.safetensors.index.json", "in/a.safetensors",
               "in/b.safetensors"},
              input);
  const Safetensors file(scratch.path("in"));
  for (const StoredTensor& entry : file.entries()) {
    law("a tensor comes from the input",
        [&] { return entry.shape.numel() <= 2 * std::ssize(input); });
    const Tensor tensor = file.load(entry.name);
    law("a tensor loads as it is described",
        [&] { return tensor.shape() == entry.shape && tensor.dtype() == entry.dtype; });
  }
}

}  // namespace tessera
