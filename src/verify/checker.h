#pragma once

#include "src/verify/replay.h"

namespace tessera::verify {

struct Thoroughness {
  bool every_candidate = false;
  // Random combinations of layouts for each case. By default it depends on the mesh.
  std::optional<int> samples = {};
  bool compiled = false;
};

// Runs cases under many layouts of one mesh. All ranks of the job make each call.
class Checker {
 public:
  Checker(Mesh mesh, Thoroughness thoroughness);

  // Nothing, or the lines that say what went wrong with the case that `make` gives.
  std::optional<std::string> problem_with(const std::function<Case()>& make, std::uint64_t seed);

  const Mesh& mesh() const { return mesh_; }
  std::int64_t runs() const { return runs_; }

 private:
  std::vector<Layouts> layouts_for(const Case& test, Dice& dice) const;

  Mesh mesh_;
  Thoroughness thoroughness_;
  std::int64_t runs_ = 0;
};

}  // namespace tessera::verify
