// The input is a config.json, and then a generation_config.json.
#include <tessera/models/pretrained.h>

#include "src/layout/process.h"
#include "tests/fuzz/folder.h"
#include "tests/fuzz/fuzz.h"

namespace tessera {

void fuzz::read(std::string_view input) {
  static const test::Scratch scratch;
  write_parts(scratch, {"config.json", "generation_config.json"}, input);
  models::read_special_tokens(scratch.path("."));
  models::Config config = models::read_config(scratch.path("."));

  // The model has the last word on sizes. In a dry run, it takes no memory.
  this_process.dry_run = true;
  config.layers = 1;
  const models::LanguageModel model(config, Mesh({{"tp", 1}}), {.initialize = false});
  const std::string printed = models::config_json(model.config());
  law("a model's config is read as it prints",
      [&] { return models::config_json(models::parse_config(printed)) == printed; });
}

}  // namespace tessera
