// Makes the forms of a `Step` from a function of vectors. Include it as `simd.h` describes.

#include "src/cpu/simd.h"
#include "src/cpu/strips.h"

// A guard that opens again for each instruction set.
#if defined(TESSERA_CPU_STEP_FORMS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_CPU_STEP_FORMS_H
#undef TESSERA_CPU_STEP_FORMS_H
#else
#define TESSERA_CPU_STEP_FORMS_H
#endif

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

// A step takes 16 bools at a time at most.
template <class T>
using StepTag = hn::CappedTag<T, kStepWidth>;
template <class T>
using StepVec = hn::Vec<StepTag<T>>;
template <class T>
inline constexpr std::int64_t kStepLanes = hn::MaxLanes(StepTag<T>());

// The three ways in which a function meets memory. `kHeld` is the argument that is given.
template <class T, int kArgument, int kHeld>
HWY_INLINE StepVec<T> argument(const void* const (&args)[3], std::int64_t at, StepVec<T> held) {
  if constexpr (kArgument == kHeld) {
    return held;
  } else {
    return hn::LoadU(StepTag<T>(), static_cast<const T*>(args[kArgument]) + at);
  }
}

template <class T, class Function>
struct Arithmetic {
  static constexpr bool kGivesBools = false;

  template <int kHeld>
  static HWY_INLINE StepVec<T> of(const void* const (&args)[3], std::int64_t at, StepVec<T> held) {
    return Function()(argument<T, 0, kHeld>(args, at, held), argument<T, 1, kHeld>(args, at, held),
                      argument<T, 2, kHeld>(args, at, held));
  }
  static HWY_INLINE void put(StepVec<T> result, void* out, std::int64_t at) {
    hn::StoreU(result, StepTag<T>(), static_cast<T*>(out) + at);
  }
};

template <class T, class Function>
struct Comparison {
  static constexpr bool kGivesBools = true;

  template <int kHeld>
  static HWY_INLINE auto of(const void* const (&args)[3], std::int64_t at, StepVec<T> held) {
    return Function()(argument<T, 0, kHeld>(args, at, held), argument<T, 1, kHeld>(args, at, held),
                      held);
  }
  static HWY_INLINE void put(hn::Mask<StepTag<T>> holds, void* out, std::int64_t at) {
    const hn::RebindToUnsigned<StepTag<T>> words;
    const hn::Rebind<std::uint8_t, StepTag<T>> bytes;
    const auto ones = hn::IfThenElseZero(hn::RebindMask(words, holds), hn::Set(words, 1));
    if constexpr (sizeof(T) == 1) {
      hn::StoreU(ones, bytes, static_cast<std::uint8_t*>(out) + at);
    } else {
      hn::StoreU(hn::TruncateTo(bytes, ones), bytes, static_cast<std::uint8_t*>(out) + at);
    }
  }
};

template <class T>
struct Selection : Arithmetic<T, void> {
  using Words = hn::RebindToUnsigned<StepTag<T>>;

  static HWY_INLINE hn::Vec<Words> conditions(const std::uint8_t* from) {
    const auto bytes = hn::LoadU(hn::Rebind<std::uint8_t, Words>(), from);
    if constexpr (sizeof(T) == 1) {
      return bytes;
    } else if constexpr (sizeof(T) == 4) {
      return hn::PromoteTo(Words(), bytes);
    } else {
      return hn::PromoteTo(Words(), hn::PromoteTo(hn::Rebind<std::uint32_t, Words>(), bytes));
    }
  }

  template <int kHeld>
  static HWY_INLINE StepVec<T> of(const void* const (&args)[3], std::int64_t at, StepVec<T> held) {
    const auto fails =
        conditions(static_cast<const std::uint8_t*>(args[0]) + at) == hn::Zero(Words());
    return hn::IfThenElse(hn::RebindMask(StepTag<T>(), fails),
                          argument<T, 2, kHeld>(args, at, held),
                          argument<T, 1, kHeld>(args, at, held));
  }
};

// `kUnrolled` is for a single instruction, beside which the loop's own would count. Argument
// `kUniform` is read once.
template <class T, class Way, int kUnrolled = 1, int kUniform = -1>
[[gnu::flatten]] void loop_of(void* out, const void* a, const void* b, const void* c,
                              std::int64_t count) {
  const void* const args[] = {a, b, c};
  auto held = hn::Zero(StepTag<T>());
  if constexpr (kUniform >= 0) held = argument<T, kUniform, -1>(args, 0, held);
  std::int64_t at = 0;
  for (; kUnrolled > 1 && at + kUnrolled * kStepLanes<T> <= count;) {
#pragma GCC unroll 4
    for (int i = 0; i < kUnrolled; ++i, at += kStepLanes<T>)
      Way::put(Way::template of<kUniform>(args, at, held), out, at);
  }
  for (; at < count; at += kStepLanes<T>)
    Way::put(Way::template of<kUniform>(args, at, held), out, at);
}

// As many as the calling convention passes in registers.
inline constexpr int kStripVectors = 8;
using Floats = Vec<float>;
using Registers = Floats[kStripVectors];

// Returns the order to go on with, or null after the last.
using RealLink = const Order* (*)(const Order* order, std::int64_t start, Floats, Floats, Floats,
                                  Floats, Floats, Floats, Floats, Floats);

template <class Work>
[[gnu::flatten]] const Order* work_and_jump(const Order* order, std::int64_t start, Floats v0,
                                            Floats v1, Floats v2, Floats v3, Floats v4, Floats v5,
                                            Floats v6, Floats v7) {
  Registers v = {v0, v1, v2, v3, v4, v5, v6, v7};
  Work::on(v, *order, start);
  ++order;
  return reinterpret_cast<RealLink>(order->link)(order, start, v[0], v[1], v[2], v[3], v[4], v[5],
                                                 v[6], v[7]);
}

template <class Work>
Link link_of() {
  return reinterpret_cast<Link>(work_and_jump<Work>);
}

HWY_INLINE void load_registers(Registers& v, const Order& order, int argument, std::int64_t start) {
  if (!order.loads) return;
  const float* from = order.args[argument]->at<float>(start);
#pragma GCC unroll 8
  for (int i = 0; i < kStripVectors; ++i) v[i] = load(from + i * kLanes<float>);
}

HWY_INLINE void keep_registers(const Registers& v, const Order& order, std::int64_t start) {
  if (!order.keeps) return;
  auto* to = order.out->at<float>(start);
#pragma GCC unroll 8
  for (int i = 0; i < kStripVectors; ++i) store(v[i], to + i * kLanes<float>);
}

// A comparison leaves its argument in the registers.
template <class Way, int kHeld>
struct Computing {
  static HWY_INLINE void on(Registers& v, const Order& order, std::int64_t start) {
    load_registers(v, order, kHeld, start);
    const void* const args[] = {order.args[0]->at(start), order.args[1]->at(start),
                                order.args[2]->at(start)};
    [[maybe_unused]] void* out = order.out->at(start);
#pragma GCC unroll 8
    for (int i = 0; i < kStripVectors; ++i) {
      const auto result = Way::template of<kHeld>(args, i * kLanes<float>, v[i]);
      if constexpr (Way::kGivesBools) {
        Way::put(result, out, i * kLanes<float>);
      } else {
        v[i] = result;
      }
    }
    if (!Way::kGivesBools) keep_registers(v, order, start);
  }
};

// `kHeld` are the arguments that an f32 step can take from the registers.
template <class T, class Way, int kUnrolled, int... kHeld>
Step step_of() {
  Step step{loop_of < T, Way, HWY_TARGET == HWY_SCALAR ? 1 : kUnrolled > };
  if constexpr (std::is_same_v<T, float>)
    ((step.links[kHeld] = link_of<Computing<Way, kHeld>>()), ...);
  if constexpr (std::is_same_v<T, float> && kUnrolled > 1 && HWY_TARGET != HWY_SCALAR)
    ((step.uniform_loops[kHeld] = loop_of<T, Way, kUnrolled, kHeld>), ...);
  return step;
}

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
