#include "hub/resolve.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/letters.h"
#include "hub/cache.h"
#include "hub/convert.h"
#include "hub/fill.h"
#include "hub/names.h"
#include "hub/selection.h"

namespace quern::hub {
namespace {

namespace fs = std::filesystem;

template <typename Job>
auto with_one_error_type(const Job& job) {
  try {
    return job();
  } catch (const fs::filesystem_error& error) {
    fail("cannot use {}: {}", quote(error.path1().native()), error.code().message());
  }
}

// The variant that the name and the option agree on, or an empty one for the default.
std::string wanted_variant(const std::string& named, const Options& options) {
  std::string type = lower_case(options.type);
  if (named.empty() || named == kCheckpoint) return type;
  require(type.empty() || type == named, "the model's name asks for {}, but --type for {}",
          quote(named), quote(type));
  return named;
}

// What a checkpoint is converted to for a variant, if it can be.
std::optional<std::string> conversion_type(const std::string& variant) {
  if (variant.empty()) return ConvertOptions().type;
  if (std::ranges::count(conversion_types(), variant) == 0) return std::nullopt;
  return variant;
}

// Reads FOLDER[:TYPE]. The folder need not exist.
std::pair<fs::path, std::string> split_local_name(std::string_view name) {
  const size_t colon = name.rfind(':');
  const std::string type =
      colon == std::string_view::npos ? "" : lower_case(name.substr(colon + 1));
  if (type.empty() || !conversion_type(type) || fs::exists(name)) return {name, ""};
  return {name.substr(0, colon), type};
}

fs::path resolve_local(const fs::path& folder, const std::string& variant,
                       const Reporter& reporter) {
  const std::optional<std::string> type = conversion_type(variant);
  require(type.has_value(), "cannot convert to {}; choose from {}", quote(variant),
          fmt::join(conversion_types(), ", "));
  const Checkpoint source = Checkpoint::local(folder);
  const Shelf shelf = Shelf::of_checkpoint(folder);
  if (const Entry* found = find_conversion(shelf, source, *type)) return shelf.path_of(*found);
  LockedShelf locked(shelf, reporter);
  return locked.path_of(store_conversion(locked, source, *type, reporter));
}

Checkpoint stored_checkpoint(const Shelf& shelf, const Entry& entry) {
  return {shelf.folder_of(entry), entry.version};
}

// What a name without QUANT stands for among downloaded GGUF files or, if their checkpoint is gone,
// among conversions.
const Entry* best_cached(const Shelf& shelf) {
  const auto rank = [](const Entry& entry) {
    return entry.converted && entry.variant == ConvertOptions().type ? -1
                                                                     : quant_rank(entry.variant);
  };
  const bool has_checkpoint = shelf.find(kCheckpoint) != nullptr;
  const Entry* best = nullptr;
  for (const Entry& entry : shelf.entries()) {
    if (entry.variant == kCheckpoint || (entry.converted && has_checkpoint)) continue;
    if (shelf.is_usable(entry) && (best == nullptr || rank(entry) <= rank(*best))) best = &entry;
  }
  return best;
}

// Uses the cache alone.
std::optional<fs::path> resolve_cached(const Shelf& shelf, const std::string& variant,
                                       const Reporter& reporter) {
  const Entry* checkpoint = shelf.find(kCheckpoint);
  const Entry* found = variant.empty() ? best_cached(shelf) : shelf.find(variant);
  if (found != nullptr && (!found->converted || checkpoint == nullptr)) {
    if (variant.empty()) reporter.note(fmt::format("using {}:{}", shelf.name(), found->variant));
    return shelf.path_of(*found);
  }
  const std::optional<std::string> type = conversion_type(variant);
  if (checkpoint == nullptr || !type) return std::nullopt;
  found = find_conversion(shelf, stored_checkpoint(shelf, *checkpoint), *type);
  if (found != nullptr) return shelf.path_of(*found);
  LockedShelf locked(shelf, reporter);
  checkpoint = locked.find(kCheckpoint);
  if (checkpoint == nullptr) return std::nullopt;
  return locked.path_of(
      store_conversion(locked, stored_checkpoint(locked, *checkpoint), *type, reporter));
}

fs::path pull_variant(const Shelf& shelf, const std::string& variant, const Reporter& reporter) {
  const Access access = read_access();
  require(!access.offline, "{}{}{} must be fetched from the hub, but HF_HUB_OFFLINE is set",
          shelf.name(), variant.empty() ? "" : ":", variant);
  Repository repository(shelf.name(), access, reporter);
  if (const GgufModel model = select_gguf(repository.files(), variant); !model.files.empty()) {
    if (variant.empty()) reporter.note(fmt::format("using {}:{}", shelf.name(), model.quant));
    LockedShelf locked(shelf, reporter);
    return locked.path_of(store_download(
        locked, repository, variant.empty() ? model.quant : variant, model.files, reporter));
  }
  const std::vector<RemoteFile> files = select_checkpoint(repository.files());
  const std::optional<std::string> type = conversion_type(variant);
  if (files.empty() || !type) {
    const auto choices = files.empty() ? available_quants(repository.files()) : conversion_types();
    require(!choices.empty(), "{} holds neither a GGUF model nor a safetensors checkpoint",
            shelf.name());
    fail("{} has no {}; choose from {}", shelf.name(), quote(variant), fmt::join(choices, ", "));
  }
  LockedShelf locked(shelf, reporter);
  const Entry checkpoint = store_download(locked, repository, kCheckpoint, files, reporter);
  return locked.path_of(
      store_conversion(locked, stored_checkpoint(locked, checkpoint), *type, reporter));
}

fs::path resolve_any(std::string_view model, const Options& options) {
  const auto [path, type] = split_local_name(model);
  if (fs::is_directory(path))
    return resolve_local(path, wanted_variant(type, options), options.reporter);
  if (fs::exists(model)) {
    if (!options.type.empty()) {
      options.reporter.note(
          "--type has no effect on a GGUF file; `quern convert` changes its type");
    }
    return model;
  }
  const std::optional<ModelName> name = parse_model_name(model);
  // "models/x.gguf" has the form of a repository, but is a mistyped path.
  const bool names_file = name && name->repository == model && lower_case(model).ends_with(".gguf");
  require(name && !names_file,
          "there is no file or folder {}; a model on the hub is named owner/repo[:QUANT]",
          quote(model));
  const std::string variant = wanted_variant(name->variant, options);
  const Shelf shelf = Shelf::of_repository(name->repository);
  if (const auto cached = resolve_cached(shelf, variant, options.reporter)) return *cached;
  return pull_variant(shelf, variant, options.reporter);
}

uint64_t remove_from(const Shelf& shelf, const std::string& variant) {
  // Waiting for the lock would delete what another process has only just fetched.
  const auto refuse = [&](std::string_view) {
    fail("another process works on {}; remove it later", quote(shelf.name()));
  };
  LockedShelf locked(shelf, {.note = refuse});
  uint64_t bytes = 0;
  for (const Entry& entry : std::vector(locked.entries())) {
    if (variant.empty() || entry.variant == variant) bytes += locked.remove(entry);
  }
  return bytes;
}

bool holds(const Shelf& shelf, const std::string& variant) {
  return std::ranges::any_of(shelf.entries(), [&](const Entry& entry) {
    return variant.empty() || entry.variant == variant;
  });
}

}  // namespace

fs::path resolve(std::string_view model, const Options& options) {
  return with_one_error_type([&] { return resolve_any(model, options); });
}

fs::path pull(std::string_view name, const Options& options) {
  const std::optional<ModelName> parsed = parse_model_name(name);
  require(parsed.has_value(), "{} is not of the form owner/repo[:QUANT]", quote(name));
  return with_one_error_type([&] {
    return pull_variant(Shelf::of_repository(parsed->repository),
                        wanted_variant(parsed->variant, options), options.reporter);
  });
}

std::vector<CachedModel> list() {
  return with_one_error_type([] {
    std::vector<CachedModel> models;
    for (const Shelf& shelf : Shelf::all()) {
      for (const Entry& entry : shelf.entries()) {
        models.push_back({shelf.name() + ":" + entry.variant, shelf.bytes_of(entry)});
        if (!shelf.is_usable(entry)) continue;
        models.back().path =
            entry.variant == kCheckpoint ? shelf.folder_of(entry) : shelf.path_of(entry);
      }
    }
    std::ranges::sort(models, {}, &CachedModel::name);
    return models;
  });
}

uint64_t remove(std::string_view model) {
  return with_one_error_type([&] {
    if (const std::optional<ModelName> name = parse_model_name(model)) {
      const Shelf shelf = Shelf::of_repository(name->repository);
      if (holds(shelf, name->variant)) return remove_from(shelf, name->variant);
    }
    if (const auto [folder, type] = split_local_name(model); !folder.empty()) {
      const Shelf shelf = Shelf::of_checkpoint(folder);
      if (holds(shelf, type)) return remove_from(shelf, type);
    }
    fail("the cache holds no {}; `quern list` shows what it holds", quote(model));
  });
}

}  // namespace quern::hub
