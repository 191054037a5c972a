#include <sys/ioctl.h>
#include <unistd.h>

#include "cli/answerer.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/line_editor.h"
#include "cli/model_argument.h"
#include "cli/signals.h"
#include "cli/text_input.h"
#include "text/answer_format.h"

namespace quern::cli {
namespace {

constexpr std::string_view kChatHelp =
    "Alt-Enter starts a new line, Ctrl-C stops an answer, /clear starts afresh, Ctrl-D quits.\n";

std::string without_last_line_ends(std::string text) {
  return std::move(text.erase(text.find_last_not_of('\n') + 1));
}

/// Standard input is not read beside -p or -f, where a pipe that a script left open would hang us.
void note_unread_input(const TextArgument& prompt) {
  int waiting = 0;
  if (prompt.given() && prompt.file != "-" && isatty(STDIN_FILENO) == 0 &&
      ioctl(STDIN_FILENO, FIONREAD, &waiting) == 0 && waiting > 0) {
    note("standard input is not read when -p or -f gives the prompt");
  }
}

/// The turns so far, and the prompt that they make. With no template, each turn stands alone.
class Conversation {
 public:
  Conversation(const text::Tokenizer& tokenizer, std::optional<text::ChatTemplate> chat,
               const std::optional<std::string>& system, text::Thinking thinking,
               bool parse_control)
      : tokenizer_(tokenizer),
        chat_(std::move(chat)),
        thinking_(std::move(thinking)),
        parse_control_(parse_control) {
    if (system) opening_.push_back({"system", *system});
    clear();
  }

  EncodedPrompt prompt_for(const std::string& message) const {
    if (!chat_) return {tokenizer_.encode(message, {.parse_control = parse_control_})};
    std::vector<text::ChatMessage> messages = messages_;
    messages.push_back({"user", message});
    return encode_chat(tokenizer_, chat_->render(messages, {.note = note}, thinking_));
  }

  const text::ChatTemplate* chat() const { return chat_ ? &*chat_ : nullptr; }

  void add_turn(const std::string& message, const std::string& answer) {
    messages_.push_back({"user", message});
    messages_.push_back({"assistant", answer});
  }

  void clear() { messages_ = opening_; }

 private:
  const text::Tokenizer& tokenizer_;
  std::optional<text::ChatTemplate> chat_;
  text::Thinking thinking_;
  bool parse_control_;
  std::vector<text::ChatMessage> opening_;
  std::vector<text::ChatMessage> messages_;
};

/// A message that is refused is dropped, and the chat goes on.
void take_turn(Conversation& conversation, Answerer& answerer, const std::string& message) {
  EncodedPrompt prompt;
  try {
    prompt = conversation.prompt_for(message);
    check_fits(std::ssize(prompt.tokens), answerer.context());
  } catch (const Error& error) {
    note(fmt::format("{}; that message is dropped, and /clear starts afresh", error.what()));
    return;
  }
  const Answer answer = answerer.answer(prompt);
  if (!answer.content.empty()) conversation.add_turn(message, answer.content);
}

void chat(Conversation& conversation, Answerer& answerer) {
  const DeferredStop so_that_ctrl_c_stops_only_the_answer;
  LineEditor editor;
  print_aside(kChatHelp);
  while (const std::optional<std::string> message = editor.read()) {
    if (message == "/exit" || message == "/quit" || message == "/bye") break;
    if (message == "/help" || message == "/?") {
      print_aside(kChatHelp);
    } else if (message == "/clear") {
      conversation.clear();
      note("the conversation starts afresh");
    } else if (!message->empty()) {
      take_turn(conversation, answerer, *message);
      print_aside("\n");
    }
  }
}

class Run final : public Command {
 public:
  Options options() override {
    const Options own = {
        Option("-sys, --system-prompt TEXT", "the system message", store(system_.text)),
        Option("-sysf, --system-prompt-file FILE", "the same from a file", store(system_.file)),
        template_option(template_file_),
        Option("-rea, --reasoning on|off|auto", "whether the model thinks",
               [this](const std::string& text) {
                 const std::string word = parse_choice(text, {"on", "off", "auto"});
                 thinking_.on = word == "auto" ? std::nullopt : std::optional(word == "on");
               }),
        Option("--reasoning-effort LEVEL", "such as low, medium or high", store(thinking_.effort)),
        Option("-j, --json-schema JSON", "a schema that answers follow", store(schema_.text)),
        Option("-jf, --json-schema-file FILE", "the same from a file", store(schema_.file)),
        Option("--grammar GBNF", "a grammar that answers follow", store(grammar_.text)),
        Option("--grammar-file FILE", "the same from a file", store(grammar_.file)),
        Option("--raw, -no-cnv, --no-conversation", "continue the text, with no chat template",
               assign(raw_)),
        Option("--no-parse-special", "with --raw, read control tokens' spellings as plain text",
               assign(parse_control_, false)),
        without_effect("--jinja", "templates are always Jinja"),
        without_effect("-st, --single-turn", "a prompt always gets one answer"),
        without_effect("--no-display-prompt", "the prompt is never printed"),
    };
    return model_.options() + prompt_.prompt_options("answer this and exit") + own +
           steering_.options();
  }

  ModelArgument* model() override { return &model_; }

  void run() override {
    require_usage(!raw_ || !(system_.given() || template_file_),
                  "--raw uses no chat template, so it takes neither one nor a system message");
    require_usage(!raw_ || !(thinking_.on || thinking_.effort),
                  "--raw uses no chat template, so it cannot set the reasoning");
    require_usage(!schema_.given() || !grammar_.given(), "give a schema or a grammar, not both");
    steering_.generation.stream.chat = !raw_;
    model_.check();
    const std::optional<std::string> message = read_message();
    std::optional<std::string> system;
    if (system_.given()) system = read_typed(system_);

    const ModelFile file = model_.open();
    const text::Tokenizer tokenizer(file.gguf.metadata, console_reporter());
    std::optional<text::ChatTemplate> chat_template;
    if (!raw_) chat_template = file.chat_template(template_file_);
    Conversation conversation(tokenizer, std::move(chat_template), system, thinking_,
                              parse_control_);
    const ConstraintMaker constraint_for = read_format(tokenizer, conversation.chat());
    if (!message) {
      Answerer answerer(file.load(model_.load), tokenizer, steering_, constraint_for);
      return chat(conversation, answerer);
    }

    // Refused now, and not once the weights have been read.
    const EncodedPrompt prompt = conversation.prompt_for(*message);
    const int context = model_.load.context;
    check_fits(std::ssize(prompt.tokens),
               context > 0 ? context : models::describe(file.gguf).trained_context);
    note_unread_input(prompt_);
    model_.load.snapshots = 0;  // there is no second turn
    Answerer(file.load(model_.load), tokenizer, steering_, constraint_for).answer(prompt);
  }

 private:
  /// Editors and `echo` end a text with a line end that is no part of the message.
  std::string read_typed(const TextArgument& argument) const {
    return raw_ || argument.text ? argument.read() : without_last_line_ends(argument.read());
  }

  /// A faulty schema or grammar is refused here, and a note about one is printed just once.
  ConstraintMaker read_format(const text::Tokenizer& tokenizer,
                              const text::ChatTemplate* chat) const {
    text::AnswerOptions options;
    if (schema_.given()) options.schema = schema_.read();
    if (grammar_.given()) options.grammar = grammar_.read();
    const text::AnswerFormat trial(tokenizer, chat, {}, options, console_reporter());
    return [&tokenizer, chat, options](std::span<const Token> prompt) {
      return text::AnswerFormat(tokenizer, chat, prompt, options).constraint();
    };
  }

  /// None for a chat.
  std::optional<std::string> read_message() const {
    if (!prompt_.given() && isatty(STDIN_FILENO) != 0) return std::nullopt;
    std::string message = read_typed(prompt_);
    require(!message.empty() || (raw_ && prompt_.given()),
            "the prompt is empty; give one with -p, -f or standard input");
    return message;
  }

  ModelArgument model_;
  TextArgument prompt_;
  TextArgument system_;
  TextArgument schema_;
  TextArgument grammar_;
  std::optional<std::string> template_file_;
  text::Thinking thinking_;
  bool raw_ = false;
  bool parse_control_ = true;
  Steering steering_;
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<Run>(); }

}  // namespace quern::cli
