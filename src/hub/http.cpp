#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <exception>

#include "base/letters.h"
#include "hub/names.h"

namespace quern::hub {
namespace {

constexpr int kMaxRedirects = 10;
// The body of a redirect or an error is skipped, but only so much of it.
constexpr uint64_t kMaxSkippedBytes = 1 << 20;

std::string take(char* allocated) {
  const std::unique_ptr<char, void (*)(void*)> owner(allocated, curl_free);
  return allocated != nullptr ? allocated : "";
}

class Url {
 public:
  explicit Url(const std::string& url) { go_to(url); }

  // `url` may be relative to the present one.
  void go_to(const std::string& url) {
    require(curl_url_set(handle_.get(), CURLUPART_URL, url.c_str(), 0) == CURLUE_OK,
            "an address of the hub is malformed; check HF_ENDPOINT");
  }

  std::string part(CURLUPart which, unsigned flags = 0) const {
    char* text = nullptr;
    curl_url_get(handle_.get(), which, &text, flags);
    return take(text);
  }

  std::string origin() const {
    return lower_case(fmt::format("{}://{}:{}", part(CURLUPART_SCHEME), part(CURLUPART_HOST),
                                  part(CURLUPART_PORT, CURLU_DEFAULT_PORT)));
  }

 private:
  std::unique_ptr<CURLU, void (*)(CURLU*)> handle_{curl_url(), curl_url_cleanup};
};

long status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

std::string header(CURL* curl, const char* name) {
  curl_header* found = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

// The target of `<target>; rel="next"` in a Link header.
std::string next_link(std::string_view links) {
  const size_t relation = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  if (relation == std::string_view::npos) return "";
  const std::string_view target = links.substr(links.rfind('<', relation) + 1);
  return std::string(target.substr(0, target.find('>')));
}

// The state of libcurl's callbacks, through which no exception may pass.
struct Transfer {
  CURL* curl;
  const Http::Request& request;
  uint64_t received = 0;
  std::exception_ptr error;

  template <typename Step>
  bool attempt(const Step& step) {
    try {
      step();
    } catch (...) {
      error = std::current_exception();
    }
    return !error;
  }

  void deliver(std::string_view bytes) {
    const long status = status_of(curl);
    if (status == 200 || status == 206) {
      request.receive((status == 206 ? request.from : 0) + received, bytes);
    } else {
      require(received < kMaxSkippedBytes, "the hub answers with status {}", status);
    }
    received += bytes.size();
  }

  static size_t write(char* data, size_t, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    return transfer.attempt([&] { transfer.deliver({data, size}); }) ? size : CURL_WRITEFUNC_ERROR;
  }

  static int progress(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    auto& transfer = *static_cast<Transfer*>(self);
    return transfer.attempt(transfer.request.tick) ? 0 : 1;
  }
};

[[noreturn]] void fail_transfer(CURLcode code, const std::string& origin) {
  const std::string cause =
      fmt::format("cannot fetch from {}: {}", origin, curl_easy_strerror(code));
  switch (code) {
    case CURLE_PARTIAL_FILE:
    case CURLE_RECV_ERROR:
    case CURLE_SEND_ERROR:
    case CURLE_GOT_NOTHING:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
    case CURLE_OPERATION_TIMEDOUT: throw TransientError(cause);
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      fail("{}; SSL_CERT_FILE can name the certificates to trust", cause);
    default: fail("{}; check the network, HF_ENDPOINT and the proxy variables", cause);
  }
}

}  // namespace

Http::Http(Access access) : access_(std::move(access)), curl_(curl_easy_init(), curl_easy_cleanup) {
  CURL* curl = curl_.get();
  require(curl != nullptr, "cannot start libcurl");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "quern");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, access_.timeout_seconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, access_.timeout_seconds);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Transfer::write);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, Transfer::progress);
  if (!access_.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, access_.ca_file.c_str());
  if (!access_.ca_folder.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, access_.ca_folder.c_str());
}

Http::Response Http::get(const Request& request) {
  Url url(request.url);
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    const long status = get_once(url.part(CURLUPART_URL), request);
    if (status == 408 || status == 429 || status >= 500) {
      throw TransientError(fmt::format("{} answers with status {}", url.origin(), status));
    }
    const bool moved = status >= 300 && status < 400;
    const std::string target =
        moved ? header(curl_.get(), "Location") : next_link(header(curl_.get(), "Link"));
    if (target.empty()) return {status};
    url.go_to(target);
    if (!moved) return {status, url.part(CURLUPART_URL)};
  }
  fail("the hub redirects more than {} times", kMaxRedirects);
}

long Http::get_once(const std::string& url, const Request& request) {
  CURL* curl = curl_.get();
  const std::string origin = Url(url).origin();
  const std::string home = Url(access_.endpoint).origin();
  require(origin.starts_with("https:") || !home.starts_with("https:"),
          "the hub points to {}, which is not encrypted", origin);
  const std::string authorization = "Authorization: Bearer " + access_.token;
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      origin == home && !access_.token.empty() ? curl_slist_append(nullptr, authorization.c_str())
                                               : nullptr,
      curl_slist_free_all);
  const std::string range = fmt::format("{}-", request.from);
  Transfer transfer{curl, request};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_RANGE, request.from > 0 ? range.c_str() : nullptr);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  const CURLcode code = curl_easy_perform(curl);
  if (transfer.error) std::rethrow_exception(transfer.error);
  if (code != CURLE_OK) fail_transfer(code, origin);
  return status_of(curl);
}

std::string Http::escape_path(std::string_view path) {
  std::string escaped;
  for (const char letter : path) {
    escaped += letter == '/' ? "/" : take(curl_easy_escape(nullptr, &letter, 1));
  }
  return escaped;
}

}  // namespace quern::hub
