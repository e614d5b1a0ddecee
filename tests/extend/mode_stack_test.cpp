#include <tessera/extend.h>

#include <thread>

#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

namespace {

using Words = std::vector<std::string>;

// Hands each call to a function.
struct Handler : Mode {
  explicit Handler(std::function<Tensors(Call&)> handle) : handle(std::move(handle)) {}
  Tensors on_op(Call& call) override { return handle(call); }

  std::function<Tensors(Call&)> handle;
};

// Writes `name:op` for each op, and counts collectives.
struct Diary : Mode {
  Diary(std::string name, Words& seen) : name(std::move(name)), seen(seen) {}
  Tensors on_op(Call& call) override {
    seen.push_back(fmt::format("{}:{}", name, call.op.name()));
    return dispatch(call);
  }
  void on_collective(const Collective& /*collective*/) override { ++collectives; }

  std::string name;
  Words& seen;
  int collectives = 0;
};

Tensor sharded() { return distribute(tensor({1.0F, 2.0F, 3.0F, 4.0F}), {line_mesh(), {Shard(0)}}); }

}  // namespace

TEST_CASE("users' modes see a call from the top down, and then the infrastructure in its order") {
  const Tensor x = sharded();
  Words seen;
  Diary first("first", seen), second("second", seen), recorder("recorder", seen),
      profile("profile", seen);
  const ModeScope a(first);
  const ModeScope b(profile, Infrastructure::profile);
  const ModeScope c(second);
  const ModeScope d(recorder, Infrastructure::recorder);
  exp(x);
  CHECK(seen == Words{"second:exp", "first:exp", "recorder:exp", "profile:exp"});
  CHECK(mode_stack() == std::vector<Mode*>{&second, &first, &profile});
  CHECK_THROWS_WITH(ModeScope(first, Infrastructure::profile), Mentions("only one"));
  CHECK(current_mode() == &second);
}

TEST_CASE("modes can be popped or disabled for a scope, and belong to one thread") {
  const Tensor x = sharded();
  Words seen;
  Diary lower("lower", seen), upper("upper", seen);
  const ModeScope a(lower);
  const ModeScope b(upper);
  {
    const PopMode popped;
    CHECK(&popped.mode() == &upper);
    exp(x);
    const DisableModes none;
    full_tensor(sin(x));
    CHECK_THROWS_WITH(PopMode(), Mentions("no mode"));
  }
  std::thread([] { cos(ones({2}, {.device = Device::cpu})); }).join();
  CHECK(seen == Words{"lower:exp"});
  CHECK(lower.collectives == 0);
}

TEST_CASE("only the modes below are active in a handler, and an exception leaves the stack whole") {
  const Tensor x = sharded();
  Words seen;
  Diary lower("lower", seen);
  Handler upper([&](Call& call) -> Tensors {
    CHECK(current_mode() == &lower);
    require(call.op.name() != "log", "no logarithms");
    return {neg(dispatch(call)[0])};
  });
  const ModeScope a(lower);
  const ModeScope b(upper);
  CHECK_THROWS_WITH(log(x), Mentions("log: no logarithms"));
  CHECK_SAME(abs(x), tensor({-1.0F, -2.0F, -3.0F, -4.0F}));
  CHECK(seen == Words{"lower:abs", "lower:neg"});
}

TEST_CASE("a mode may change arguments, and gradients follow what it did") {
  const Tensor w = sharded().requires_grad_();
  Handler tripler([](Call& call) {
    CHECK(to_string(call) == "add(f32[4]:S0, f32[4]:S0, alpha=1)");
    call.args.set("alpha", 3);
    return dispatch(call);
  });
  const Tensor y = [&] {
    const ModeScope scope(tripler);
    return w + w;
  }();
  sum(y).backward();
  CHECK_SAME(w.grad(), full({4}, 4.0));
}

TEST_CASE("a mode cannot pass on a call that has lost an operand") {
  const Tensor x = sharded();
  Handler careless([](Call& call) {
    call.operands.pop_back();
    return dispatch(call);
  });
  const ModeScope scope(careless);
  CHECK_THROWS_WITH(x + x, Mentions("name 2 tensors, but the call has 1"));
}

TEST_CASE("modes see the backward pass and hear of collectives") {
  const Tensor w = ones({4}, Layout::replicated(line_mesh()), {.requires_grad = true});
  const Tensor loss = sum(w * sharded());
  Words seen;
  Diary diary("", seen);
  const ModeScope scope(diary);
  const CommStats sent = traffic_of([&] { loss.backward(); });
  CHECK(std::count(seen.begin(), seen.end(), ":expand") == 1);
  CHECK(diary.collectives == sent.collectives);
}

TEST_CASE("the schema holds whatever a mode answers") {
  const Tensor x = sharded();
  const std::string layout = to_string(x.layout());
  Handler copier([](Call& call) -> Tensors {
    call.out.clear();
    return {redistribute(dispatch(call)[0].clone(), Layout::replicated(line_mesh()))};
  });
  Handler mute([](Call& /*call*/) { return Tensors{}; });
  {
    const ModeScope scope(copier);
    const Tensor returned = add_(x, 1);
    CHECK(shares_memory(returned, x));
    CHECK(to_string(returned.layout()) == layout);
    CHECK_THROWS_WITH(narrow(x, 0, 0, 2), Mentions("promises a view"));
    const ModeScope silent(mute);
    CHECK_THROWS_WITH(exp(x), Mentions("answered with 0 results"));
  }
  CHECK_SAME(x, tensor({2.0F, 3.0F, 4.0F, 5.0F}));
}

TEST_CASE("a result is new even if a mode answers with an argument, or a view of one") {
  const Tensor x = sharded().requires_grad_();
  const bool as_view = GENERATE(false, true);
  Handler skipper([&](Call& call) -> Tensors {
    if (call.op.name() != "mul") return dispatch(call);
    return {as_view ? narrow(call.operands[0], 0, 0, 4) : call.operands[0]};
  });
  const ModeScope scope(skipper);
  sum(add_(x * 1, 5)).backward();
  CHECK_SAME(x, sharded());
  CHECK_SAME(x.grad(), ones({4}));
}

TEST_CASE("a mode that empties an operand gets an error") {
  const Tensor x = sharded();
  Handler dropper([](Call& call) {
    call.operands[1] = {};
    return dispatch(call);
  });
  const ModeScope scope(dropper);
  CHECK_THROWS_WITH(x + x, Mentions("left an operand undefined"));
}
