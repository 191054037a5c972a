#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "base/error.h"
#include "support/tiny_model.h"

namespace quern {

/// A model with more experts than a step needs, on a disk that can be made to fail.
class FailingDisk {
 public:
  explicit FailingDisk(int layers = 3)
      : file(TinyModel{"qwen3moe", 16, Format::Q8_0, layers, 64, 2, 1, 32, 64}.file()) {
    for (auto& [name, tensor] : file.tensors) {
      if (name.ends_with("_exps.weight")) tensor.source = std::make_shared<Part>(*this, tensor);
    }
  }

  gguf::File file;

  /// One read in `count` fails, until 20 have, in the tensors whose names start so.
  void fail_one_in(int count, const std::string& start = "") {
    reads_ = 0;
    count_ = count;
    start_ = start;
  }

 private:
  struct Part final : Source {
    Part(FailingDisk& disk, Tensor tensor) : disk(&disk), tensor(std::move(tensor)) {}
    uint64_t size() const override { return tensor.source->size(); }
    void read(uint64_t offset, std::span<std::byte> out) const override {
      require(!disk->fails(tensor.name), "a bad sector");
      tensor.source->read(offset, out);
    }

    FailingDisk* disk;
    Tensor tensor;
  };

  bool fails(const std::string& tensor) {
    if (count_ == 0 || !tensor.starts_with(start_)) return false;
    const int read = ++reads_;
    return read % count_ == 0 && read <= 20 * count_;
  }

  int count_ = 0;
  std::string start_;
  std::atomic<int> reads_ = 0;
};

}  // namespace quern
