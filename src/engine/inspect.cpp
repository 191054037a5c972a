#include "engine/inspect.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "backends/cpu/cpu.h"
#include "base/error.h"
#include "engine/devices.h"
#include "engine/work.h"

namespace quern {
namespace {

using Weights = std::vector<WeightId>;

Weights main_weights(const Embed& op) { return {op.table}; }
Weights main_weights(const Norm& op) { return {op.weight}; }
Weights main_weights(const Conv& op) { return {op.weight}; }
Weights main_weights(const HeadLinear& op) { return {op.weight}; }
Weights main_weights(const Route& op) { return {op.router}; }
Weights main_weights(const GatedWeights& gated) { return {gated.gate, gated.up, gated.down}; }
Weights main_weights(const Ffn& op) { return main_weights(op.weights); }
Weights main_weights(const Experts& op) { return main_weights(op.weights); }
Weights main_weights(const Linear& op) {
  Weights weights;
  for (const auto& part : op.projections) weights.push_back(part.weight);
  return weights;
}
Weights main_weights(const auto&) { return {}; }

/// Such as "%1 = norm(%0, blk.0.attn_norm.weight f32)".
std::string line_of(const Plan& plan, const Operation& operation) {
  const auto names = [](const std::vector<ValueId>& values) {
    std::vector<std::string> words(values.size());
    std::ranges::transform(values, words.begin(),
                           [](ValueId id) { return fmt::format("%{}", static_cast<int>(id)); });
    return words;
  };
  const std::vector<std::string> results = names(values_written(operation));
  std::vector<std::string> arguments = names(values_read(operation));
  for (const WeightId id : std::visit([](const auto& op) { return main_weights(op); }, operation)) {
    arguments.push_back(fmt::format("{} {}", plan[id].name, info(plan[id].format).name));
  }
  return fmt::format("{}{}{}({})", fmt::join(results, ", "), results.empty() ? "" : " = ",
                     name_of(operation), fmt::join(arguments, ", "));
}

void add_kernels(const Plan& plan, const Operation& operation, const Backend& device,
                 std::map<std::string, std::string>& kernels) {
  if (std::holds_alternative<Embed>(operation) || std::holds_alternative<Norm>(operation) ||
      std::holds_alternative<Conv>(operation)) {
    return;
  }
  for (const WeightId id : std::visit([](const auto& op) { return main_weights(op); }, operation)) {
    // A router's product is in floats, whatever its format.
    const Format format = std::holds_alternative<Route>(operation) ? Format::F32 : plan[id].format;
    // The name of a slice is that of its tensor, and a range.
    const std::string& name = plan[id].name;
    kernels[name.substr(0, name.find('['))] = cpu::product_kernel(device, format);
  }
}

Facts::Runnable inspect_model(const gguf::File& file, const LoadOptions& options,
                              const Reporter& reporter) {
  const models::Model model = models::describe(file, reporter);
  const std::unique_ptr<Backend> device = open_device(options.device, options.threads);
  const Site site = survey_site(*device, model, options, 1, reporter);
  const Fit fit = fit_model(model, options, {&site, 1}, reporter);
  const Sizing& sizing = fit.sizing;
  try {
    check_fit(fit);
  } catch (const Error& refusal) {
    reporter.note(refusal.what());
  }
  Facts::Runnable facts = {
      .layers = model.layers,
      .vocabulary = model.vocabulary(),
      .trained_context = model.trained_context,
      .context = sizing.context,
      .snapshots = sizing.snapshots,
      .sampler = default_sampler(file.metadata, reporter),
      .memory = sizing.memory,
      .fit = fit,
      .cache_bytes_per_token = entry_bytes(model.plan, sizing.capacity, Pool::Full) / kPageTokens,
      .bytes_read_per_token =
          static_cast<int64_t>(step_work(model.plan, sizing.capacity, {}).bytes)};
  for (const Operation& operation : model.plan.operations) {
    facts.plan.push_back(line_of(model.plan, operation));
    add_kernels(model.plan, operation, *device, facts.kernels);
  }
  return facts;
}

}  // namespace

Facts inspect(const gguf::File& file, const LoadOptions& options, const Reporter& reporter) {
  Facts facts = {.architecture = file.metadata.get<std::string>("general.architecture")};
  for (const auto& [name, tensor] : file.tensors) {
    auto use = std::ranges::find(facts.formats, tensor.format, &Facts::FormatUse::format);
    if (use == facts.formats.end()) use = facts.formats.insert(use, {.format = tensor.format});
    ++use->tensors;
    use->weights += tensor.shape.weights();
    use->bytes += tensor.bytes();
    facts.parameters += tensor.shape.weights();
    facts.bytes += tensor.bytes();
  }
  std::ranges::sort(facts.formats, std::greater(), &Facts::FormatUse::bytes);

  const std::vector<std::string_view> known = models::architectures();
  if (file.tensors.empty()) {
    reporter.note("the file holds no weights, only metadata");
  } else if (std::ranges::count(known, facts.architecture) == 0) {
    reporter.note(fmt::format("architecture {} is not supported; Quern runs {}",
                              quote(facts.architecture), fmt::join(known, ", ")));
  } else {
    facts.model = inspect_model(file, options, reporter);
  }
  return facts;
}

}  // namespace quern
