// `quern pull`, `list`, `rm` and `convert`.
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model_argument.h"
#include "cli/signals.h"
#include "hub/convert.h"
#include "hub/resolve.h"

namespace quern::cli {
namespace {

class Pull final : public Command {
 public:
  Options options() override {
    return {required({"NAME", "owner/repo[:QUANT]", store(name_)}), type_option(type_)};
  }

  void run() override {
    print(hub::pull(name_, {.type = type_, .reporter = console_reporter()}).native() + "\n");
  }

 private:
  std::string name_;
  std::string type_;
};

class List final : public Command {
 public:
  Options options() override { return {}; }

  void run() override {
    std::vector<Row> rows;
    for (const hub::CachedModel& model : hub::list()) {
      rows.push_back({model.name, format_bytes(model.bytes),
                      model.path ? model.path->native() : "(interrupted)"});
    }
    if (rows.empty()) note("the cache holds no models; `quern pull owner/repo` fetches one");
    print(format_table(rows, "<><"));
  }
};

class Remove final : public Command {
 public:
  Options options() override {
    const Reader add_name = [this](const std::string& name) { names_.push_back(name); };
    return {required(repeatable({"NAME", "one or more, as `quern list` shows them", add_name}))};
  }

  void run() override {
    for (const std::string& name : names_) {
      note(fmt::format("removed {}, which frees {}", name, format_bytes(hub::remove(name))));
    }
  }

 private:
  std::vector<std::string> names_;
};

class Convert final : public Command {
 public:
  Options options() override {
    return {required({"SOURCE", "a checkpoint's folder or a GGUF file", store(source_)}),
            required({"OUT", "the GGUF file to write", store(destination_)}),
            type_option(conversion_.type), threads_option(conversion_.threads)};
  }

  void run() override {
    const DeferredStop so_that_no_part_is_left;
    hub::convert(source_, destination_, conversion_, console_reporter());
    note(fmt::format("wrote {} ({}, {})", destination_, conversion_.type,
                     format_bytes(std::filesystem::file_size(destination_))));
  }

 private:
  std::string source_;
  std::string destination_;
  hub::ConvertOptions conversion_;
};

}  // namespace

std::unique_ptr<Command> pull_command() { return std::make_unique<Pull>(); }
std::unique_ptr<Command> list_command() { return std::make_unique<List>(); }
std::unique_ptr<Command> rm_command() { return std::make_unique<Remove>(); }
std::unique_ptr<Command> convert_command() { return std::make_unique<Convert>(); }

}  // namespace quern::cli
