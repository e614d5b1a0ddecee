#pragma once

#include "src/compile/pass.h"
#include "src/dispatch/recording.h"

namespace tessera::compiler {

// A product or a convolution that is put off until a pass reads its result. The two then run as one
// op, and the pass takes each block while that is in the cache. If anything else needs the result,
// it is made then.
class Lead final : public Recording {
 public:
  // `call` has a `KernelWithEpilogue`, and outlives this. Unless the result `is_kept`, the pass may
  // overwrite it.
  Lead(Call& call, Spec result, bool is_kept);
  ~Lead() { result_.impl().promise = {}; }
  Lead(const Lead&) = delete;
  Lead& operator=(const Lead&) = delete;

  // Its history is left as it is.
  const Tensor& result() const { return result_; }

  // The results of the pass, if it could run with a lead that owes one of its sources.
  static std::optional<Tensors> run_with(const std::shared_ptr<const Pass>& pass,
                                         const Tensor& domain, std::span<const Tensor> sources,
                                         std::span<const Scalar> scalars);

  void run(std::string_view cause) override;

 private:
  void deliver(const Tensor& made) const;

  Call& call_;
  Tensor result_;
  bool is_kept_;
};

}  // namespace tessera::compiler
