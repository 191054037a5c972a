#include "hub/repository.h"

#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/letters.h"
#include "hub/names.h"

namespace quern::hub {
namespace {

using nlohmann::json;

constexpr int kMaxTries = 4;
constexpr int kMaxPages = 200;
constexpr size_t kMaxPageBytes = 8 << 20;
constexpr size_t kMaxFiles = 200'000;
constexpr uint64_t kMaxFileBytes = uint64_t{1} << 42;

void add_files(const json& page, std::vector<RemoteFile>& files) {
  for (const json& entry : page.get_ref<const json::array_t&>()) {
    if (entry.at("type") != "file") continue;
    const json& stored = entry.contains("lfs") && entry["lfs"].is_object() ? entry["lfs"] : entry;
    RemoteFile file = {entry.at("path"), entry.at("size").get_ref<const uint64_t&>(),
                       lower_case(stored.at("oid").get_ref<const std::string&>())};
    require(file.size <= kMaxFileBytes, "the hub lists {} as larger than the limit of {}",
            quote(file.path), format_bytes(kMaxFileBytes));
    if (is_safe_path(file.path)) files.push_back(std::move(file));
  }
}

}  // namespace

Repository::Repository(std::string name, Access access, const Reporter& reporter)
    : name_(std::move(name)), http_(std::move(access)) {
  const std::string api = fmt::format("{}/api/models/{}", http_.access().endpoint, name_);
  try {
    revision_ = json::parse(get_page(api + "/revision/main", reporter).body).at("sha");
    require(revision_.size() >= 40 && revision_.size() <= 64 &&
                revision_.find_first_not_of("0123456789abcdef") == std::string::npos,
            "the hub gives {} as the revision of {}", quote(revision_), name_);
    Page page = {.next = fmt::format("{}/tree/{}?recursive=true", api, revision_)};
    for (int pages = 0; !page.next.empty(); ++pages) {
      require(pages < kMaxPages && files_.size() <= kMaxFiles,
              "the list of files in {} is longer than the limit of {} pages or {} files", name_,
              kMaxPages, kMaxFiles);
      page = get_page(page.next, reporter);
      add_files(json::parse(page.body), files_);
    }
  } catch (const json::exception&) {
    fail("the answer about {} is not a hub's; check HF_ENDPOINT and the proxy variables", name_);
  }
}

Repository::Page Repository::get_page(const std::string& url, const Reporter& reporter) {
  Page page;
  const auto receive = [&](uint64_t offset, std::string_view bytes) {
    require(offset + bytes.size() <= kMaxPageBytes,
            "an answer about {} is larger than the limit of {}", name_,
            format_bytes(kMaxPageBytes));
    page.body.append(bytes);
  };
  const auto tick = [&] { reporter.progress("asking the hub", 0, 1); };
  const auto step = [&] {
    page.body.clear();
    const Http::Response response = http_.get({.url = url, .receive = receive, .tick = tick});
    check_status(response.status, name_);
    page.next = response.next_page;
  };
  persist(step, 0, reporter);
  return page;
}

void Repository::fetch(const RemoteFile& file, Http::Request request) {
  request.url = fmt::format("{}/{}/resolve/{}/{}", http_.access().endpoint, name_, revision_,
                            Http::escape_path(file.path));
  check_status(http_.get(request).status, fmt::format("{} of {}", quote(file.path), name_));
}

void Repository::check_status(long status, std::string_view what) const {
  if (status == 200 || status == 206) return;
  // The hub answers alike for what is missing and what is private.
  if (status == 401 || status == 403 || status == 404) {
    fail(
        "the hub does not serve {} (status {}); check the name, and for a private or gated model "
        "{}",
        what, status,
        http_.access().token.empty() ? "set HF_TOKEN" : "that your token is valid and has access");
  }
  fail("the hub answers with status {} for {}", status, what);
}

void Repository::persist(const std::function<void()>& step, const uint64_t& reached,
                         const Reporter& reporter) {
  for (int tries = 1;; ++tries) {
    const uint64_t before = reached;
    try {
      return step();
    } catch (const TransientError& error) {
      if (reached > before) tries = 1;
      if (tries == kMaxTries) fail("{}; try again later, and a download will resume", error.what());
      reporter.note(fmt::format("{}; trying again", error.what()));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(125) * (1 << tries));
  }
}

}  // namespace quern::hub
