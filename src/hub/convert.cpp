#include "hub/convert.h"

#include <set>

#include "base/error.h"
#include "base/output_file.h"
#include "gguf/writer.h"
#include "hub/checkpoint.h"
#include "hub/recipe.h"

namespace quern::hub {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kQuantizationVersion = 2;

/// The files of a checkpoint that may hold its settings, tokenizer, templates or weights.
std::vector<fs::path> checkpoint_files(const fs::path& folder) {
  const std::set<fs::path> kinds = {".json", ".jinja", ".model", ".txt", ".safetensors", ".bin"};
  std::vector<fs::path> files;
  for (const fs::path& place : {folder, folder / "additional_chat_templates"}) {
    std::error_code ignored;
    for (const fs::path& path : fs::directory_iterator(place, ignored)) {
      if (kinds.contains(path.extension())) files.push_back(path);
    }
  }
  return files;
}

void protect(const std::vector<fs::path>& sources, const fs::path& destination) {
  for (const fs::path& written : {destination, OutputFile::temporary_path(destination)}) {
    for (const fs::path& source : sources) {
      if (std::error_code ignored; fs::equivalent(source, written, ignored)) {
        fail("writing {} would overwrite the source {}; choose another name",
             quote(destination.native()), quote(source.native()));
      }
    }
  }
}

gguf::File open_model(const fs::path& source, const fs::path& destination,
                      const Reporter& reporter) {
  if (std::error_code ignored; fs::is_directory(source, ignored)) {
    protect(checkpoint_files(source), destination);
    return open_checkpoint(source, reporter);
  }
  require(source.extension() != ".safetensors", "{} is part of a checkpoint; name its folder",
          quote(source.native()));
  return gguf::open(source);
}

using Formats = std::map<const Tensor*, Format>;

Formats choose_formats(const gguf::File& file, const Recipe& recipe, const Reporter& reporter) {
  Formats formats;
  int misfits = 0;
  int rounded_again = 0;
  for (const auto& [name, tensor] : file.tensors) {
    const Format wanted = wanted_format(recipe, file, name);
    const Format format = formats[&tensor] = fitting_format(wanted, tensor.shape.columns);
    misfits += format != wanted;
    rounded_again += format != tensor.format && !is_float(format) && !is_float(tensor.format);
  }
  if (misfits > 0) {
    reporter.note(fmt::format("{} tensors get a larger format: their rows are not whole {} blocks",
                              misfits, recipe.name));
  }
  if (rounded_again > 0) {
    reporter.note(fmt::format(
        "{} quantized tensors are rounded a second time; the original weights give a better model",
        rounded_again));
  }
  return formats;
}

void relabel(gguf::Metadata& metadata, const Recipe& recipe) {
  metadata.set("general.file_type", recipe.file_type);
  metadata.set("general.quantization_version", kQuantizationVersion);
  // These described how the source was made.
  for (const char* key : {"general.alignment", "quantize.imatrix.file", "quantize.imatrix.dataset",
                          "quantize.imatrix.entries_count", "quantize.imatrix.chunks_count"}) {
    metadata.erase(key);
  }
}

}  // namespace

void convert(const fs::path& source, const fs::path& destination, const ConvertOptions& options,
             const Reporter& reporter) {
  const Recipe& recipe = find_recipe(options.type);
  gguf::File file = open_model(source, destination, reporter);
  protect(file.paths, destination);
  relabel(file.metadata, recipe);
  const Formats formats = choose_formats(file, recipe, reporter);
  gguf::write(destination, file,
              {.format = [&](const Tensor& tensor) { return formats.at(&tensor); },
               .threads = options.threads,
               .reporter = reporter});
}

}  // namespace quern::hub
