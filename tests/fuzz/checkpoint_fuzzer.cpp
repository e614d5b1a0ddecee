// The input is a manifest, then bytes to fill the ranks' files, then damage to the first of those.
// The files get right checksums, as does a manifest that starts with `{`: no fuzzer would find
// them.
#include <tessera/factories.h>
#include <tessera/io/checkpoint.h>

#include <algorithm>

#include "src/io/checkpoint/rank_file.h"
#include "tests/fuzz/folder.h"
#include "tests/fuzz/fuzz.h"

namespace tessera {
namespace {

void write_rank_files(const std::string& folder, const io::Manifest& manifest,
                      std::string_view filling) {
  constexpr int kMostFiles = 4;
  constexpr std::int64_t kMostBytes = 1 << 16;
  for (int rank = 0; rank < std::min<int>(manifest.file_bytes.size(), kMostFiles); ++rank) {
    std::string pieces(filling);
    pieces.resize(std::min(manifest.file_bytes[rank], kMostBytes));
    io::RankFile::write(folder, manifest.id, rank, std::as_bytes(std::span(pieces)), false);
  }
}

}  // namespace

void fuzz::read(std::string_view input) {
  const test::Scratch scratch;
  const std::string folder = scratch.path(".");
  const std::string_view manifest = take_part(input);
  scratch.write(io::kManifestName,
                manifest.starts_with('{') ? io::sealed(manifest) : std::string(manifest));
  write_rank_files(folder, io::read_manifest(folder), take_part(input));
  File(scratch.path(io::RankFile::name(0)), "r+b").write(input);

  const Checkpoint checkpoint(folder);
  checkpoint.verify();
  law("a checkpoint that passes its check loads", [&] {
    State state = State::empty();
    for (const StoredTensor& tensor : checkpoint.tensors()) {
      state.add(tensor.name, empty(tensor.shape, {.dtype = tensor.dtype}));
    }
    checkpoint.load(state, {.allow_unused = true});
    return true;
  });
}

}  // namespace tessera
