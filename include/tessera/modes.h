#pragma once

#include <tessera/extend/mode.h>
#include <tessera/run.h>

#include <chrono>
#include <map>
#include <set>
#include <string>

/// The modes that ship with Tessera. Each works while a `ModeScope` holds it, on every rank alike:
///
///     ts::CommCounter counter;
///     const ts::ModeScope scope(counter);
///
/// `TESSERA_MODES=comm,flops,nan,shadow,profile,ops` switches them on for the whole of `run`.
namespace tessera {

/// Counts this rank's collectives and bytes, by the user's call that caused them.
class CommCounter : public Mode {
 public:
  void on_collective(const Collective& collective) override;

  /// By op; a gradient's are under `name (backward)`.
  const std::map<std::string, CommStats>& by_op() const { return by_op_; }
  /// Over all ops.
  CommStats total() const;
  /// A table, costliest first.
  std::string report() const;

 private:
  std::map<std::string, CommStats> by_op_;
};

/// Counts arithmetic and memory, by the user's call that caused them.
class FlopCounter : public Mode {
 public:
  struct Cost {
    std::int64_t calls = 0;
    /// Of products, attention, convolutions and factorizations, on the rank that has most to do.
    double flops = 0;
    /// Of this rank's parts of new results.
    std::int64_t bytes_made = 0;
  };

  Tensors on_op(Call& call) override;
  void on_kernel(double flops) override;

  /// By op; a gradient's are under `name (backward)`.
  const std::map<std::string, Cost>& by_op() const { return by_op_; }
  /// Over all ops.
  Cost total() const;
  /// The most tensor memory that this rank has had in use, of what the counter could see.
  std::int64_t peak_bytes() const { return peak_bytes_; }
  /// A table, costliest first.
  std::string report() const;

 private:
  std::map<std::string, Cost> by_op_;
  std::int64_t peak_bytes_ = 0;
};

/// Throws, on all ranks, from the first op whose result has a NaN, forward or backward.
class NanChecker : public Mode {
 public:
  Tensors on_op(Call& call) override;
};

/// Repeats each sharded op on whole tensors, and throws from the first whose result differs by more
/// than the order of rounding explains. Every rank needs the memory for that.
class Shadow : public Mode {
 public:
  Tensors on_op(Call& call) override;
};

/// Runs products, attention and convolutions of f32 tensors in `dtype`, and softmax, norms, moments
/// and losses of 16-bit ones in f32. Parameters and their gradients keep their own dtype.
class Autocast : public Mode {
 public:
  /// `dtype` is bf16 or f16.
  explicit Autocast(DType dtype);

  Tensors on_op(Call& call) override;
  std::shared_ptr<Mode> stand_in() const override { return std::make_shared<Autocast>(*this); }

 private:
  DType dtype_;
};

/// Throws, on all ranks and before anything moves, where a call that is not there to move data
/// would have some rank receive more than `most_bytes` of one tensor.
class RedistributionGuard : public Mode {
 public:
  explicit RedistributionGuard(std::int64_t most_bytes) : most_bytes_(most_bytes) {}

  void on_collective(const Collective& collective) override;

 private:
  std::int64_t most_bytes_;
};

/// Notes which ops run, for a build with `TESSERA_OPS`.
class OpRecorder : public Mode {
 public:
  Tensors on_op(Call& call) override;

  /// Their names.
  const std::set<std::string, std::less<>>& ops() const { return ops_; }

 private:
  std::set<std::string, std::less<>> ops_;
};

/// Times ops and collectives. On a GPU it waits for each, so that its time is its own.
class Profiler : public Mode {
 public:
  /// All ranks of the job make one together, which sets their clocks.
  Profiler();

  Tensors on_op(Call& call) override;
  void on_exchange(const Exchange& exchange) override;

  /// All ranks call it, and rank 0 writes one trace in Chrome's JSON, which Perfetto opens. It has
  /// a `pid` for each rank, with a compute and a communication lane. A collective is split into
  /// `wait`, until the last of its ranks has arrived, and `transfer`.
  void write(const std::string& path) const;

  /// The spans that a rank keeps. Later ones are dropped, and the trace says so.
  static constexpr std::size_t kMostSpans = 1 << 20;

 private:
  using Clock = std::chrono::steady_clock;
  struct Span {
    std::int64_t start;
    std::int64_t end;
    std::int64_t label;
    // For a collective, equal on the ranks that share it; otherwise 0.
    std::uint64_t meeting;
  };

  void add(Clock::time_point start, std::string_view name, std::uint64_t meeting);

  Clock::time_point origin_;
  std::vector<Span> spans_;
  std::map<std::string, std::int64_t> labels_;
  std::map<std::uint64_t, std::uint64_t> meetings_;
};

}  // namespace tessera
