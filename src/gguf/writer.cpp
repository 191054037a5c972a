#include "gguf/writer.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/output_file.h"
#include "base/thread_pool.h"
#include "gguf/encoding.h"
#include "quant/quantize.h"

namespace quern::gguf {
namespace {

constexpr uint32_t kVersion = 3;
constexpr int64_t kWeightsAtOnce = 1 << 22;

class Header {
 public:
  template <typename T>
  void put(const T& number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  void put(const std::string& text) {
    put(uint64_t{text.size()});
    bytes_ += text;
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(uint64_t{items.size()});
    for (const auto& item : items) put(static_cast<const T&>(item));
  }
  void put(const Value& value) {
    if (value.index() >= kScalarTypes) put(kArrayType);
    put(type_number(value.index() % kScalarTypes));
    std::visit([this](const auto& held) { this->put(held); }, value);
  }
  void put(const Shape& shape) {
    const uint32_t rank = shape.groups > 1 ? 3 : shape.rows > 1 ? 2 : 1;
    put(rank);
    put(shape.columns);
    if (rank > 1) put(shape.rows);
    if (rank > 2) put(shape.groups);
  }

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(bytes_)); }

 private:
  std::string bytes_{kMagic};
};

void pad(OutputFile& out, uint64_t written, uint64_t step) {
  out.write(std::vector<std::byte>(round_up(written, step) - written));
}

}  // namespace

void write(const std::filesystem::path& path, const File& file, const WriteOptions& options) {
  const uint64_t step = alignment(file.metadata);
  Header header;
  header.put(kVersion);
  header.put(uint64_t{file.tensors.size()});
  header.put(uint64_t{file.metadata.entries().size()});
  for (const auto& [key, value] : file.metadata.entries()) {
    header.put(key);
    header.put(value);
  }
  std::vector<std::pair<const Tensor*, Format>> contents;
  uint64_t total = 0;
  for (const auto& [name, tensor] : file.tensors) {
    const Format format = contents.emplace_back(&tensor, options.format(tensor)).second;
    require(tensor.shape.columns % info(format).scheme.block == 0,
            "tensor {} has rows of {} weights, which are not whole {} blocks", quote(name),
            tensor.shape.columns, info(format).name);
    header.put(name);
    header.put(tensor.shape);
    header.put(info(format).gguf_id);
    header.put(total);
    total += round_up<uint64_t>(byte_size(format, tensor.shape.weights()), step);
  }

  OutputFile out(path, round_up<uint64_t>(header.bytes().size(), step) + total);
  out.write(header.bytes());
  pad(out, header.bytes().size(), step);
  ThreadPool pool(options.threads);
  std::vector<std::byte> piece;
  uint64_t done = 0;
  for (const auto& [tensor, format] : contents) {
    const int64_t weights = tensor->shape.weights();
    for (int64_t first = 0; first < weights; first += kWeightsAtOnce) {
      piece.resize(byte_size(format, std::min(kWeightsAtOnce, weights - first)));
      read_as(format, *tensor, first, piece, pool);
      out.write(piece);
      options.reporter.progress("converting", done += piece.size(), total);
    }
    pad(out, done, step);
    done = round_up(done, step);
  }
  out.commit();
  options.reporter.progress("converting", total, total);
}

}  // namespace quern::gguf
