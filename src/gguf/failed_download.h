#pragma once

#include "base/source.h"

namespace quern::gguf {

/// Throws if a model's file is really what a failed download leaves: nothing at all, a web page, a
/// server's error or a Git LFS pointer. Call it once the file is known not to be what it should.
void refuse_failed_download(const Source& file);

}  // namespace quern::gguf
