#pragma once

#include <map>

#include "src/dispatch/plan.h"
#include "src/verify/case.h"
#include "src/verify/placements.h"

namespace tessera::verify {

// Makes each op take its candidates in turn, a different one in each round.
class CandidateRounds {
 public:
  Candidate choose(const Rule& rule);
  // Starts another round, unless every op has had all of its candidates.
  bool next();
  // What this round has forced so far, one op to a line.
  const std::vector<std::string>& forced() const { return forced_; }

 private:
  const std::vector<Candidate>& candidates_of(const Rule& rule);

  std::map<std::uint64_t, std::vector<Candidate>> searched_;
  std::size_t round_ = 0;
  std::size_t most_candidates_ = 0;
  std::vector<std::string> forced_;
};

// One run of a case.
struct Trial {
  Layouts layouts;
  Device device = Device::cpu;
  std::uint64_t seed = 0;  // Decides the layouts of the gradients that the outputs are given.
  CandidateRounds* rounds = nullptr;
  bool is_compiled = false;
};

// New tensors in the trial's layouts.
std::vector<Tensor> place_all(const std::vector<Values>& inputs, const Trial& trial);

// The case's op and arguments, on these tensors.
std::vector<Tensor> call(const Case& test, const std::vector<Tensor>& operands);

// Fills in what the case leaves out with the answer of one rank. Throws if gradients
// that come from there disagree with finite differences.
void complete(Case& test);

// Throws unless the trial ends as the case says, with the same bits on every rank.
void replay(const Case& test, const Trial& trial);

}  // namespace tessera::verify
