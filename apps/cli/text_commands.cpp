// `quern tokenize` and `quern template`.
#include <fmt/ranges.h>

#include "cli/command.h"
#include "cli/console.h"
#include "cli/model_argument.h"
#include "cli/text_input.h"
#include "text/tokenizer.h"

namespace quern::cli {
namespace {

class Tokenize final : public Command {
 public:
  Options options() override {
    const Options own = {
        Option("--no-bos", "add no BOS token", assign(encoding_.add_bos, false)),
        Option("--no-parse-special", "read the spellings of control tokens as plain text",
               assign(encoding_.parse_control, false)),
        Option("--stdin", "", [this](const std::string&) { text_.file.emplace("-"); }),
        without_effect("--ids", "ids are all that is printed"),
    };
    return model_.metadata_options() + text_.prompt_options("the text") + own;
  }

  void run() override {
    const text::Tokenizer tokenizer(model_.open().gguf.metadata, console_reporter());
    const std::vector<Token> tokens = tokenizer.encode(text_.read(LineEnds::Keep), encoding_);
    print(fmt::format("[{}]\n", fmt::join(tokens, ", ")));
  }

 private:
  ModelArgument model_;
  TextArgument text_;
  text::Tokenizer::Options encoding_{.add_bos = true, .parse_control = true};
};

class Template final : public Command {
 public:
  Options options() override {
    const Options own = {
        required(Option("--request FILE", "the request's JSON body, or - for standard input",
                        store(request_))),
        template_option(template_file_),
    };
    return model_.metadata_options() + own;
  }

  void run() override {
    const std::string body = read_text(request_, LineEnds::Unix, text::kMaxRequestBytes);
    const text::ChatTemplate chat = model_.open().chat_template(template_file_);
    print(text::joined(chat.render_request(body, console_reporter())));
  }

 private:
  ModelArgument model_;
  std::string request_;
  std::optional<std::string> template_file_;
};

}  // namespace

std::unique_ptr<Command> tokenize_command() { return std::make_unique<Tokenize>(); }
std::unique_ptr<Command> template_command() { return std::make_unique<Template>(); }

}  // namespace quern::cli
