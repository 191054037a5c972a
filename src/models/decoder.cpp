#include "models/decoder.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "plan/stage.h"

namespace quern::models {

Decoder::Decoder(Reader& file)
    : file_(file),
      stored_layers_(file.count("block_count", kMaxLayers)),
      layer_count_(stored_layers_ -
                   file.find_count("nextn_predict_layers", stored_layers_ - 1).value_or(0)),
      width_(file.count("embedding_length", kMaxWidth)),
      vocabulary_(file.vocabulary()),
      trained_context_(file.count("context_length", kMaxPositions)),
      epsilon_(file.positive("attention.layer_norm_rms_epsilon")) {
  require(file.find<bool>("attention.causal").value_or(true),
          "{} is false; Quern runs only models that generate text", file.path("attention.causal"));
  for (int draft = layer_count_; draft < stored_layers_; ++draft) {
    file.skip(Layer(*this, draft).path(""), "of a draft head");
  }
}

template <typename T>
std::vector<T> Decoder::cut_to_layers(std::string_view key, std::vector<T> list) const {
  require(list.size() == stored_layers_, "{} has {} entries for {} layers", file_.path(key),
          list.size(), stored_layers_);
  list.resize(layer_count_);
  return list;
}

std::optional<std::vector<int>> Decoder::find_by_layer(std::string_view key) const {
  if (file_.is_list(key)) return cut_to_layers(key, *file_.find<std::vector<int>>(key));
  const std::optional<int> all = file_.find<int>(key);
  return all ? std::optional(std::vector(layer_count_, *all)) : std::nullopt;
}

std::optional<std::vector<bool>> Decoder::find_pattern(std::string_view key) const {
  if (file_.is_list(key)) return cut_to_layers(key, *file_.find<std::vector<bool>>(key));
  const std::optional<int> nth = file_.find_count(key, kMaxPositions);
  return nth ? std::optional(all_but_every(*nth)) : std::nullopt;
}

std::vector<bool> Decoder::all_but_every(int nth) const {
  std::vector<bool> marked(layer_count_);
  for (int layer = 0; layer < layer_count_; ++layer) marked[layer] = (layer + 1) % nth != 0;
  return marked;
}

Projection Decoder::projection(const std::string& name, Shape shape, Residual residual) const {
  return projection(name, name + ".bias", shape, residual);
}

Projection Decoder::projection(const std::string& name, const std::string& bias_name, Shape shape,
                               Residual residual) const {
  Projection result = {file_.tensor(name + ".weight", shape),
                       {file_.find_tensor(bias_name, {shape.rows}), residual.value}};
  const float stored_scale = file_.find_number(name + ".scale").value_or(1);
  result.options.scale = residual.scale * stored_scale;
  // An operation's scale covers the bias, and a matrix's own does not.
  if (std::optional<Tensor>& bias = result.options.bias; bias && stored_scale != 1) {
    require(stored_scale != 0, "tensor {}.scale is 0", name);
    std::vector<float> values = bias->floats();
    for (float& value : values) value /= stored_scale;
    bias = float_tensor(bias->name, bias->shape, values);
  }
  return result;
}

ValueId Decoder::embed(float scale) {
  return plan_.embed(file_.tensor("token_embd.weight", {width_, vocabulary_}),
                     scale * file_.find_number("token_embd.scale").value_or(1));
}

std::vector<Layer> Decoder::layers() {
  std::vector<Layer> all;
  all.reserve(layer_count_);
  for (int index = 0; index < layer_count_; ++index) all.emplace_back(*this, index);
  return all;
}

Model Decoder::head(ValueId x, const HeadOptions& options) && {
  x = plan_.norm(x, file_.tensor("output_norm.weight", {width_}), epsilon_);
  const bool tied = !file_.has_tensor("output.weight");
  const Projection head = projection(tied ? "token_embd" : "output", "output.bias",
                                     {width_, vocabulary_}, {.scale = options.scale});
  ValueId logits = plan_.linear(x, head.weight, head.options);
  if (options.soft_cap) {
    logits = plan_.pointwise(Pointwise::Function::SoftCap, logits, {}, *options.soft_cap);
  }
  plan_.sample(plan_.output(logits));
  Model model = {file_.architecture(), layer_count_, trained_context_, std::move(plan_).finish()};
  for (size_t index = 0; index < model.plan.operations.size(); ++index) {
    const std::string next = Layer(*this, static_cast<int>(model.layer_starts.size())).path("");
    const auto is_in_next = [&](WeightId id) { return model.plan[id].name.starts_with(next); };
    if (std::ranges::any_of(weights_read(model.plan.operations[index]), is_in_next)) {
      model.layer_starts.push_back(index);
    }
  }
  return model;
}

std::string Layer::path(std::string_view name) const {
  return fmt::format("blk.{}.{}", index_, name);
}

Tensor Layer::tensor(std::string_view name, Shape shape) const {
  return model_->file().tensor(path(name), shape);
}

std::optional<Tensor> Layer::find_tensor(std::string_view name, Shape shape) const {
  return model_->file().find_tensor(path(name), shape);
}

Projection Layer::projection(std::string_view name, Shape shape, Residual residual) const {
  return model_->projection(path(name), shape, residual);
}

ValueId Layer::norm(ValueId x, std::string_view name, Residual residual) const {
  const Tensor weight = tensor(std::string(name) + ".weight", {plan().width(x)});
  return plan().norm(x, weight, model_->epsilon(), residual);
}

ValueId Layer::linear(ValueId x, std::string_view name, int rows, Residual residual) const {
  return plan().linears(x, {projection(name, {plan().width(x), rows}, residual)}).front();
}

ValueId Layer::narrow(ValueId x) const {
  return index_ == model_->layer_count() - 1 ? plan().select_rows(x) : x;
}

ValueId Layer::conclude(ValueId mixed, std::string_view name, Residual residual) const {
  mixed = narrow(mixed);
  if (residual.value) residual.value = narrow(*residual.value);
  return linear(mixed, name, width(), residual);
}

Projection slice_rows(Projection projection, Slice slice) {
  projection.weight = slice_rows(projection.weight, slice);
  if (std::optional<Tensor>& bias = projection.options.bias) bias = slice_columns(*bias, slice);
  return projection;
}

}  // namespace quern::models
