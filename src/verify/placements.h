#pragma once

#include <tessera/extend/arguments.h>

#include "src/layout/hash.h"
#include "src/verify/values.h"

// The layouts that a case is tried under, and its tensors in them.
namespace tessera::verify {

// Seeded choices, which are the same on every rank.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : seed_(seed) {}

  std::uint64_t next() { return mix(mix(seed_, ++throws_), seed_); }
  std::int64_t below(std::int64_t count) { return static_cast<std::int64_t>(next() >> 8) % count; }

 private:
  std::uint64_t seed_;
  std::uint64_t throws_ = 0;
};

// One layout for each input.
using Layouts = std::vector<Layout>;

// Any placement on each axis, any cuts, any order of nesting.
Layout random_layout(const Mesh& mesh, const Values& tensor, Dice& dice);

// Without repeats: all inputs replicated; each input alone, and all together, sharded on each
// dimension with default and with lopsided cuts, and pending; and `samples` random combinations.
std::vector<Layouts> layouts_to_try(const Mesh& mesh, const std::vector<Values>& inputs,
                                    int samples, Dice& dice);

// For each other kind of pending reduction that the op's rule lets pass, its inputs so pending.
std::vector<Layouts> layouts_that_pass(const Mesh& mesh, const Arguments& arguments,
                                       const std::vector<Values>& inputs);

// A new tensor with exactly this value, made without communication. Pending parts are spread over
// the ranks. Under a layout without a mesh it is plain, on `device`.
Tensor place(const Values& whole, const Layout& layout, Device device);

}  // namespace tessera::verify
