#include "engine/engine.h"

#include <algorithm>

#include "base/error.h"
#include "engine/chain.h"
#include "engine/devices.h"
#include "engine/ranks.h"

namespace quern {
namespace {

std::vector<Site> all_sites(const gguf::File& file, const models::Model& model,
                            const LoadOptions& options, const Backend& device,
                            const Reporter& reporter) {
  cluster::Link* link = options.link;
  const int processes = link != nullptr ? link->place().local_ranks : 1;
  const Site own = survey_site(device, model, options, processes, reporter);
  return link != nullptr ? gather_sites(*link, file, own) : std::vector{own};
}

Fit announced(Fit fit, const Reporter& reporter) {
  check_fit(fit);
  for (const std::string& line : lines_of(fit)) {
    (fit.is_whole() ? reporter.detail : reporter.note)(line);
  }
  return fit;
}

StepShape shape_of(const Step& step) {
  return {static_cast<int>(step.spans.size()),
          static_cast<int>(step.tokens.size() / step.spans.size()), step.spans[0].first_position};
}

}  // namespace

Engine::Engine(const gguf::File& file, const LoadOptions& options, const Reporter& reporter)
    : model_(models::describe(file, reporter)),
      default_sampler_(quern::default_sampler(file.metadata, reporter)),
      backend_(open_device(options.device, options.threads, reporter)),
      sites_(all_sites(file, model_, options, *backend_, reporter)),
      fit_(announced(fit_model(model_, options, sites_, reporter), reporter)),
      scheduler_({{sizing().capacity, retention_of(model_.plan), sizing().snapshots,
                   std::ranges::all_of(sites_, &Site::one_arithmetic)},
                  context(),
                  model_.vocabulary(),
                  model_.logits(),
                  suppressed_tokens(file.metadata, model_.vocabulary()),
                  fit_.parts.size() > 1 ? static_cast<int>(sites_.size()) : 0}),
      program_(options.link != nullptr
                   ? lead_ranks(*options.link, model_, fit_, *backend_, options.threads, reporter)
                   : compile_parts(model_.plan, fit_.parts, 0, sizing().capacity, *backend_,
                                   options.threads, reporter)) {}

std::span<const Event> Engine::advance() {
  // The scheduler counts a step as written once it is handed out, so it cannot outlive a lost one.
  require(!failed_, "an earlier step failed on the device; load the model again");
  failed_ = true;
  while (const std::optional<Scheduler::Batch> batch = scheduler_.next()) {
    for (const auto& [pool, from, to] : batch->copies) program_->copy(pool, from, to);
    program_->submit(batch->step);
    last_shape_ = shape_of(batch->step);
  }
  std::span<const Event> events;
  if (scheduler_.in_flight() > 0) events = scheduler_.complete(program_->wait());
  failed_ = false;
  return events;
}

std::vector<ProfileEntry> Engine::profile() const {
  return profile_of(model_.plan, sizing().capacity, last_shape_, program_->timings());
}

}  // namespace quern
