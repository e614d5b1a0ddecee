#pragma once

#include <tessera/named.h>
#include <tessera/tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <string>

namespace tessera::io {

// The ranks that use a file together, and fail together. All members make each call.
class Team {
 public:
  static Team job();
  // The members of the tensors' meshes, or the job if those differ; without a mesh, this rank.
  static Team of(std::span<const Tensor> tensors);

  const std::vector<int>& ranks() const { return mesh_.ranks(); }
  bool has_this_rank() const { return mesh_.contains(rank()); }
  // Whether this is the one rank that does what only one may.
  bool leads() const;

  // Runs `work`, which makes no collective. Gives all the message of the first rank that it throws
  // on.
  std::optional<std::string> first_failure(const std::function<void()>& work) const;
  // The same, and throws that message.
  void together(const std::function<void()>& work) const;
  // What `work` returns or throws on the leader.
  std::string from_leader(const std::function<std::string()>& work) const;
  bool any(bool condition) const { return first_of(condition ? "true" : "").has_value(); }
  // All ranks' numbers, of which each gives as many, one rank's after another's.
  std::vector<std::uint64_t> gather(const std::vector<std::uint64_t>& numbers) const;

  // Throws, quoting the first difference, unless all ranks give the same lines.
  void check_same(const std::vector<std::string>& lines) const;
  // Throws unless all ranks give these tensors and `lines`, and no kernel has met bad data. Ranks
  // may each have a tensor on a mesh of their own, as `Mesh::sub` gives, if the copies are equal.
  // Tells for each tensor whether this rank's copy is the leader's, which is the one to write.
  std::vector<bool> agree_on(const NamedTensors& tensors, std::vector<std::string> lines) const;

 private:
  explicit Team(std::vector<int> ranks);

  struct Said {
    int rank;
    std::string text;
  };
  // Of the first rank whose text is not empty.
  std::optional<Said> first_of(const std::string& text) const;
  void check_copies(const NamedTensors& tensors) const;

  Mesh mesh_;
};

}  // namespace tessera::io
