#include <tessera/io/safetensors.h>
#include <tessera/models/pretrained.h>
#include <tessera/models/sampling.h>

#include "tests/support/shared_folder.h"
#include "tests/training/models.h"

namespace tessera::test {
namespace {

TEST_CASE("an exported model loads on any mesh as it was") {
  const Config config = GENERATE(from_range(tiny_configs()));
  const SharedFolder scratch;
  const std::string folder = scratch.path("new/model");
  const LanguageModel model =
      shaken_model(config, model_meshes().back(), {.dtype = f32, .fully_sharded = true});
  const models::SpecialTokens special = {1, {2, 3}};
  models::export_pretrained(model, folder, {.tokenizer = Tokenizer::bytes(), .special = special});
  CHECK(models::read_special_tokens(folder) == special);
  CHECK(Tokenizer(folder).is_bytes());
  for (const Mesh& mesh : model_meshes()) {
    CAPTURE(mesh);
    const LanguageModel loaded = models::load_pretrained(folder, mesh, {.fully_sharded = true});
    CHECK(loaded.config() == model.config());
    for (const std::string& name : model.parameters().names()) {
      CHECK_SAME(loaded.parameters().at(name), model.parameters().at(name));
    }
  }
}

TEST_CASE("GPT-2's matrices are published transposed, with queries, keys and values joined") {
  const SharedFolder scratch;
  const LanguageModel model = shaken_model(tiny_configs()[0], model_meshes().back());
  models::export_pretrained(model, scratch.path());
  const Safetensors file(scratch.path());
  const auto whole = [&](const std::string& name) {
    return full_tensor(model.parameters().at("h.1." + name).detach());
  };
  const Tensor joined =
      cat({whole("attn.q.weight"), whole("attn.k.weight"), whole("attn.v.weight")});
  CHECK_SAME(file.load("h.1.attn.c_attn.weight"), transpose(joined, 0, 1));
  CHECK_SAME(narrow(file.load("h.1.attn.c_attn.bias"), 0, 16, 8), whole("attn.v.bias"));
  CHECK_SAME(file.load("h.1.attn.c_proj.weight"), transpose(whole("attn.c_proj.weight"), 0, 1));
  CHECK(file.at("wpe.weight").shape == Shape{5, 8});
  CHECK(file.entries().size() == 4 + 2 * 12);
}

TEST_CASE("weights of another model are refused before anything changes") {
  const SharedFolder scratch;
  const Config config = tiny_configs()[0];
  const Mesh mesh = model_meshes().back();
  models::export_pretrained(shaken_model(config, mesh), scratch.path());
  const auto [size, value, answer] = GENERATE(table<std::int64_t Config::*, int, std::string>(
      {{&Config::layers, 1, "no place for 'h.1."},
       {&Config::layers, 3, "h.2.ln_1.weight"},
       {&Config::hidden, 9, "'h.0.mlp.c_fc.weight' has the shape [8,32]"}}));
  Config other = config;
  other.*size = value;
  const LanguageModel model(other, mesh);
  const Tensor table = model.parameters().at("wte.weight").detach(), before = table.clone();
  CHECK_THROWS_WITH(models::load_weights(model, scratch.path()), Mentions(answer));
  CHECK_SAME(table, before);
}

TEST_CASE("a tied table may be stored as the head, or beside a head that equals it") {
  const bool is_gpt2 = GENERATE(true, false);
  const SharedFolder scratch;
  const Mesh mesh = model_meshes().back();
  const LanguageModel model =
      shaken_model(tiny_configs()[is_gpt2 ? 0 : 2], mesh, {.fully_sharded = true});
  const std::string name = is_gpt2 ? "wte.weight" : "model.embed_tokens.weight";
  const Tensor table = model.parameters().at(name).detach();
  models::export_pretrained(model, scratch.path());
  const Safetensors exported(scratch.path());
  const auto loaded_with = [&](const Tensor& head, bool keeps_table) {
    NamedTensors tensors = {
        {"lm_head.weight", head},
        {is_gpt2 ? "h.0.attn.bias" : "model.layers.0.self_attn.rotary_emb.inv_freq", ones({2})}};
    for (const StoredTensor& stored : exported.entries()) {
      if (keeps_table || stored.name != name) {
        tensors.emplace_back(stored.name, exported.load(stored.name));
      }
    }
    save_safetensors(scratch.path("model.safetensors"), tensors);
    return models::load_pretrained(scratch.path(), mesh, {.fully_sharded = true})
        .parameters()
        .at(name);
  };
  CHECK_SAME(loaded_with(table, true), table);
  CHECK_SAME(loaded_with(table, false), table);
  CHECK_THROWS_WITH(loaded_with(where(table == max(table), table + 1, table), true),
                    Mentions("differs from '" + name));
}

std::vector<Token> draws(const LanguageModel& model, const models::SamplerOptions& options) {
  models::Sampler sampler(model, {3, 1}, options);
  std::vector<Token> tokens(12);
  for (Token& token : tokens) token = sampler.next();
  return tokens;
}

TEST_CASE("a sampler draws alike on every mesh, also beyond the context") {
  const Config config = tiny_configs()[GENERATE(0, 1)];
  const LanguageModel alone = shaken_model(config, own_mesh());
  const LanguageModel split = shaken_model(config, model_meshes().back());
  const std::vector<Token> greedy = draws(split, {.temperature = 0});
  const Tensor text = tensor(std::vector<Token>{3, 1, greedy[0], greedy[1], greedy[2]}, {1, 5});
  CHECK(narrow(argmax(alone.logits(text), -1), 1, 1, 4).to_vector<Token>() ==
        std::vector(greedy.begin(), greedy.begin() + 4));
  CHECK(draws(split, {.temperature = 9, .top_k = 1}) == greedy);
  for (const std::int64_t top_k : {0, 3}) {
    const models::SamplerOptions options = {.temperature = 2, .top_k = top_k, .seed = 5};
    CHECK(draws(split, options) == draws(alone, options));
    CHECK(draws(split, options) != greedy);
  }
  CHECK_THROWS_WITH(models::Sampler(split, {11}), Mentions("the token 11"));
  CHECK_THROWS_WITH(models::Sampler(split, std::vector<Token>(6)), Mentions("at most 5"));
}

TEST_CASE("a sampler's draws follow the softmax of the best scores") {
  if (world_size() > 1) return;
  const LanguageModel model = shaken_model(tiny_configs()[0], own_mesh());
  const auto [best, tokens] = topk(model.logits(tensor({{3}})).detach(), 3);
  const std::vector<double> chances = softmax(best / 0.5, -1).to_vector<double>();
  std::map<Token, double> seen;
  for (std::uint64_t seed = 0; seed < 1000; ++seed) {
    seen[models::Sampler(model, {3}, {.temperature = 0.5, .top_k = 3, .seed = seed}).next()] +=
        1e-3;
  }
  for (int i = 0; i < 3; ++i) {
    CHECK(seen[tokens.to_vector<Token>()[i]] == Approx(chances[i]).margin(0.05));
  }
  CHECK(seen.size() == 3);
}

}  // namespace
}  // namespace tessera::test
