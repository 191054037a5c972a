#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/command.h"
#include "cli/console.h"
#include "cli/model_argument.h"
#include "engine/inspect.h"

namespace quern::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Longer arrays, such as vocabularies, are shown by their start and their length.
constexpr size_t kLongestArray = 128;
constexpr size_t kArrayStart = 4;

/// A float with the digits that it needs, not those of the double that it widens to.
Json to_json(float value) { return std::strtod(fmt::to_string(value).c_str(), nullptr); }

template <typename Scalar>
Json to_json(const Scalar& value) {
  return value;
}

template <typename Scalar>
Json to_json(const std::vector<Scalar>& values) {
  const bool whole = values.size() <= kLongestArray;
  Json items = Json::array();
  for (size_t i = 0; i < (whole ? values.size() : kArrayStart); ++i) {
    items.push_back(to_json(static_cast<Scalar>(values[i])));
  }
  return whole ? items : Json{{"length", values.size()}, {"start", items}};
}

Json to_json(const gguf::Value& value) {
  return std::visit([](const auto& held) { return to_json(held); }, value);
}

std::string dump(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// A name from the file, quoted only if it needs to be.
std::string shown(std::string_view name) {
  constexpr size_t kLongest = 80;
  const bool plain = std::ranges::all_of(name, [](char byte) { return byte > ' ' && byte < 127; });
  return plain && name.size() <= kLongest ? std::string(name) : quote(name.substr(0, kLongest));
}

std::string shown(const Json& value) {
  if (value.is_string()) return quote(value.get_ref<const std::string&>());
  if (value.is_primitive()) return dump(value);
  std::vector<std::string> items;
  for (const Json& item : value.is_array() ? value : value["start"]) items.push_back(shown(item));
  if (value.is_object()) items.push_back(dump(value["length"]).insert(0, "... ") + " in all");
  return fmt::format("[{}]", fmt::join(items, ", "));
}

std::string shown(const Shape& shape) {
  std::string text = fmt::to_string(shape.columns);
  if (shape.all_rows() > 1) text = fmt::format("{} x {}", shape.rows, text);
  return shape.groups > 1 ? fmt::format("{} x {}", shape.groups, text) : text;
}

std::string section(std::string_view title, std::vector<Row> rows, const std::string& alignment) {
  if (rows.empty()) return "";
  for (Row& row : rows) row.insert(row.begin(), "");
  return fmt::format("{}\n{}\n", title, format_table(rows, "<" + alignment));
}

std::vector<Row> summary_rows(const ModelFile& file, const Facts& facts) {
  std::vector<Row> rows = {{"file", file.path},
                           {"architecture", shown(std::string_view(facts.architecture))},
                           {"parameters", fmt::format("{:.1f} million", facts.parameters / 1e6)}};
  if (const auto& model = facts.model) {
    rows.push_back({"layers", fmt::to_string(model->layers)});
    rows.push_back({"vocabulary", fmt::to_string(model->vocabulary)});
    rows.push_back({"trained context", fmt::to_string(model->trained_context)});
    rows.push_back({"read per token", format_bytes(model->bytes_read_per_token)});
    const Sampler& sampler = model->sampler;
    rows.push_back({"sampling", fmt::format("--temp {} --top-k {} --top-p {} --min-p {} "
                                            "--repeat-penalty {}",
                                            sampler.temperature, sampler.top_k, sampler.top_p,
                                            sampler.min_p, sampler.repeat_penalty)});
  }
  return rows;
}

std::vector<Row> memory_rows(const Facts::Runnable& model) {
  std::vector<Row> rows = {{"weights", format_bytes(model.memory.weights)},
                           {"cache", format_bytes(model.memory.cache),
                            fmt::format("for a context of {} tokens, {} each", model.context,
                                        format_bytes(model.cache_bytes_per_token))}};
  if (model.memory.state > 0) {
    rows.push_back(
        {"state", format_bytes(model.memory.state),
         fmt::format("windows and slots, for a sequence and {} snapshots", model.snapshots)});
  }
  rows.push_back({"buffers", format_bytes(model.memory.buffers)});
  rows.push_back({"in all", format_bytes(model.memory.total())});
  return rows;
}

std::vector<Row> placement_rows(const Fit& fit) {
  std::vector<Row> rows;
  for (const std::string& line : lines_of(fit)) rows.push_back({line});
  return rows;
}

Json to_json(const MemoryNeed& need) {
  return {{"weights", need.weights},
          {"cache", need.cache},
          {"state", need.state},
          {"buffers", need.buffers},
          {"expert_cache", need.expert_cache},
          {"total", need.total()}};
}

/// Layers repeat, so the two ends of a plan tell most of it.
std::vector<Row> plan_rows(const std::vector<std::string>& plan, bool whole) {
  constexpr size_t kFirst = 12;
  constexpr size_t kLast = 6;
  std::vector<Row> rows;
  for (size_t i = 0; i < plan.size(); ++i) {
    if (whole || i < kFirst || i + kLast >= plan.size()) {
      rows.push_back({fmt::to_string(i), plan[i]});
    } else if (i == kFirst) {
      rows.push_back({"...", "--all shows every operation"});
    }
  }
  return rows;
}

/// Empty for a tensor that is in no product.
std::string kernel_of(const Facts& facts, const std::string& tensor) {
  return facts.model && facts.model->kernels.contains(tensor) ? facts.model->kernels.at(tensor)
                                                              : "";
}

std::string kernels_of(const ModelFile& file, const Facts& facts, Format format) {
  std::set<std::string> kernels;
  for (const auto& [name, tensor] : file.gguf.tensors) {
    if (tensor.format == format) kernels.insert(kernel_of(facts, name));
  }
  kernels.erase("");
  return kernels.empty() ? "" : fmt::format("kernel: {}", fmt::join(kernels, "; "));
}

std::string as_text(const ModelFile& file, const Facts& facts, bool all) {
  std::vector<Row> metadata;
  for (const auto& [key, value] : file.gguf.metadata.entries()) {
    metadata.push_back({shown(std::string_view(key)), shown(to_json(value))});
  }
  std::vector<Row> formats;
  formats.reserve(facts.formats.size());
  for (const Facts::FormatUse& use : facts.formats) {
    formats.push_back({std::string(info(use.format).name), fmt::format("{} tensors", use.tensors),
                       format_bytes(use.bytes), kernels_of(file, facts, use.format)});
  }
  std::vector<Row> tensors;
  tensors.reserve(file.gguf.tensors.size());
  for (const auto& [name, tensor] : file.gguf.tensors) {
    tensors.push_back({shown(std::string_view(name)), std::string(info(tensor.format).name),
                       shown(tensor.shape), kernel_of(facts, name)});
  }
  std::string text = section("Model", summary_rows(file, facts), "<<") +
                     section("Metadata", metadata, "<<") + section("Tensor types", formats, "<>><");
  if (all) text += section("Tensors", tensors, "<<><");
  if (facts.model) {
    text += section("Plan", plan_rows(facts.model->plan, all), "><");
    text += section("Memory needed", memory_rows(*facts.model), "<><");
    text += section("Placement, with padding and scratch", placement_rows(facts.model->fit), "<");
  }
  text.pop_back();
  return text;
}

void add_runnable(Json& json, const Facts::Runnable& model) {
  json["layers"] = model.layers;
  json["vocabulary"] = model.vocabulary;
  json["trained_context"] = model.trained_context;
  json["context"] = model.context;
  json["bytes_read_per_token"] = model.bytes_read_per_token;
  json["memory"] = to_json(model.memory);
  for (const Part& part : model.fit.parts) {
    json["placement"].push_back({{"device", part.on_gpu ? "gpu" : "cpu"},
                                 {"first_layer", part.first.layer},
                                 {"layers", part.end.layer - part.first.layer},
                                 {"memory", to_json(part.memory)},
                                 {"experts_outside", part.experts_outside},
                                 {"room", part.room.bytes}});
  }
  json["plan"] = model.plan;
}

std::string as_json(const ModelFile& file, const Facts& facts) {
  Json json;
  json["file"] = file.path.native();
  json["architecture"] = facts.architecture;
  json["parameters"] = facts.parameters;
  json["bytes"] = facts.bytes;
  if (facts.model) add_runnable(json, *facts.model);
  // Filled in one go: an ordered object searches all of its keys at each insertion.
  Json::object_t metadata;
  for (const auto& [key, value] : file.gguf.metadata.entries()) {
    metadata.emplace_back(key, to_json(value));
  }
  json["metadata"] = std::move(metadata);
  json["types"] = Json::object();
  for (const Facts::FormatUse& use : facts.formats) {
    json["types"][std::string(info(use.format).name)] = {
        {"tensors", use.tensors}, {"weights", use.weights}, {"bytes", use.bytes}};
  }
  json["tensors"] = Json::array();
  for (const auto& [name, tensor] : file.gguf.tensors) {
    const Shape& shape = tensor.shape;
    json["tensors"].push_back({{"name", name},
                               {"type", info(tensor.format).name},
                               {"shape", {shape.groups, shape.rows, shape.columns}}});
    if (std::string kernel = kernel_of(facts, name); !kernel.empty()) {
      json["tensors"].back()["kernel"] = std::move(kernel);
    }
  }
  return dump(json, 2) + "\n";
}

class Inspect final : public Command {
 public:
  Options options() override {
    const Options own = {Option("--all", "list every tensor and operation", assign(all_)),
                         Option("--json", "print all of it as JSON", assign(json_))};
    return model_.options() + own;
  }

  void run() override {
    const ModelFile file = model_.open();
    const Facts facts = inspect(file.gguf, model_.load, console_reporter());
    print(json_ ? as_json(file, facts) : as_text(file, facts, all_));
  }

 private:
  ModelArgument model_;
  bool all_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> inspect_command() { return std::make_unique<Inspect>(); }

}  // namespace quern::cli
