#include "hub/vocabulary.h"

#include "base/error.h"

namespace quern::hub {

void add_vocabulary(gguf::Metadata&, const std::filesystem::path&, int, const Reporter&) {
  fail("vocabularies cannot be converted yet");
}

}  // namespace quern::hub
