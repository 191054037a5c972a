#include "conformance/conformance.h"

#include "base/error.h"

namespace quern::conformance {

std::vector<Case> cases(const Filter&) { fail("there is no conformance suite yet"); }
std::optional<std::string> find_fault(const Case&, Backend&) { return "not run"; }

}  // namespace quern::conformance
