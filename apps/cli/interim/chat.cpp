#include "text/chat.h"

#include "base/error.h"

namespace quern::text {

ChatTemplate::ChatTemplate(const gguf::Metadata&, const std::optional<std::string>&) {
  fail("there are no chat templates yet; use --raw");
}
Prompt ChatTemplate::render(std::span<const ChatMessage>, const Reporter&) const { return {}; }
Prompt ChatTemplate::render_request(std::string_view, const Reporter&) const { return {}; }

}  // namespace quern::text
