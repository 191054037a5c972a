// Every kernel, as the host sees it. Pointers are to the device's memory. A call only queues work.
#pragma once

#include <array>
#include <cstdint>

#include "backends/cuda/layout.h"
#include "backends/cuda/runtime.h"
#include "base/numbers.h"
#include "plan/operations.h"
#include "plan/step.h"

namespace quern::cuda {

/// Rows of 32-bit elements, each filled up with zeros to a multiple of eight.
struct Rows {
  float* data = nullptr;
  int count = 0;
  int width = 0;

  constexpr int64_t pitch() const { return (width + 7U) & ~7U; }
  constexpr float* operator[](int row) const { return data + row * pitch(); }
};

/// What a product reads: rows, or their norm if there is a weight for it.
struct Operand {
  Rows rows;
  const float* norm = nullptr;
  float epsilon = 0;
};

// A step

/// A token, or `sampled_token(i)` for entry i of `StepView::sampled`.
struct TokenEntry {
  Token token;
  int position;
  int page;
  int window_page;
};

/// Each generated token is a span of its own.
struct SpanEntry {
  int first_row;
  int tokens;
  int first_position;
  int pages_at;
  int window_pages_at;  ///< where its list would start, if it had the pages behind the window
  int slot;
  /// The tokens that go on from the slot. The first of a sequence's generated tokens has them all.
  int run;
};

struct OutputEntry {
  int row;          ///< of the tokens
  int destination;  ///< in `StepView::sampled`, or -1 to sample nothing
  SamplingSettings settings;
  uint64_t key;
  int recent_at;
  int recent_count;
  int mask_at;    ///< -1 for none
  int biases_at;  ///< their tokens, and then their amounts
  int bias_count;
};

/// The generated tokens of a step, or its prompt tokens. Rows are counted from its start.
struct StepView {
  const TokenEntry* tokens = nullptr;
  const SpanEntry* spans = nullptr;
  const OutputEntry* outputs = nullptr;
  const int32_t* lists = nullptr;  ///< pages, recent tokens, masks and biases
  Token* sampled = nullptr;        ///< by the steps in flight
  Token* sampled_on_host = nullptr;
};

// Products

constexpr int kOctet = 8;
/// A token's chunk of activations: 256 f16, and the sums of every 16 as 16 more.
constexpr int kStagedBytes = 2 * (kChunk + 16);
/// The tokens of one tile of `multiply_wgmma`.
constexpr int kWideTile = 64;

/// Activations made ready for tensor cores, as [chunk][octet of places]. See kernels/stage.cuh.
struct Staged {
  std::byte* data = nullptr;
  float* scales = nullptr;  ///< for each place
  int octets = 0;
  bool for_wgmma = false;
  bool like_mma = true;  ///< in its numbers, wherever they lie
};

/// Places that one group of a matrix multiplies. They start at an octet.
struct Tile {
  int group;
  int first;
  int count;
};

/// Each token's experts. Slots are numbered on through the tokens.
struct Slots {
  Rows ids;  ///< int32
  int experts = 0;

  constexpr int count() const { return ids.count * ids.width; }
};

/// From the router's product to each token's experts. See `Route`.
struct Choice {
  Rows logits;
  bool softmax;
  const float* bias;
  int groups;
  int groups_used;
  bool renormalize;
  float scale;
  Rows ids;
  Rows weights;
};

/// Slots sorted by expert.
struct Grouping {
  int* places = nullptr;  ///< for each slot; -1 for no expert
  Tile* tiles = nullptr;
  int* tile_count = nullptr;
};

/// `out = residual + scale × share × (scales[group] × matrix × activations + bias[group])`, or the
/// activated product if the matrix is gated. What is null is left out.
struct Target {
  Matrix matrix;
  Rows out;
  const float* bias = nullptr;  ///< `Rows`, with one for each group
  Rows residual;
  float scale = 1;
  Activation activation = Activation::Silu;
  const float* scales = nullptr;
  const float* up_bias = nullptr;  ///< of a gated matrix
  const float* up_scales = nullptr;
  const float* shares = nullptr;  ///< for each place
  int64_t group_step = 0;         ///< moves `out` on for each group
};

/// Matrices that share their activations.
struct Product {
  static constexpr int kMostTargets = 4;
  static constexpr int kWarps = 8;

  std::array<Target, kMostTargets> targets;
  int target_count = 1;
  int splits = 1;  ///< warps that share the columns of a panel: 1, 2, 4 or 8
  int places = 0;  ///< tokens, if there is no grouping
  int tile_width = 1;
  int most_tiles = 0;
  /// Above 0, each group is a head with so many tiles of its own, which start at an octet.
  int head_tiles = 0;
  Grouping grouping;
  Staged staged;

  // With tiles of one place nothing is grouped or staged beforehand: a place is a token or a slot.
  Operand operand;
  bool row_for_each_slot = false;
  Slots slots;
  bool slots_settled = true;  ///< false if the kernel just before may have written them
  /// If it has logits, each block chooses for itself, and only one that mixes writes the choice.
  Choice choice{};
  /// If there are any, the target's rows are tokens, and the sum of their slots by these weights.
  Rows slot_weights;

  constexpr bool mixes() const { return slot_weights.data != nullptr; }
};

/// The most experts that `multiply_lone` can choose from, and the most slots that it can mix.
constexpr int kMostOwnExperts = 256;
constexpr int kMostMixed = 8;

/// Whether a block of `multiply_lone` has room for this matrix and so many rows of its operand.
bool suits_lone(const Gpu& gpu, const Matrix& matrix, int rows, bool normed);

struct Staging {
  Operand operand;
  int rows = 0;
  int copies = 1;       ///< the slots that share a row
  bool sorted = false;  ///< each slot has a row, which is at its place
};

/// Puts each slot's row at its place. With no `places`, row r goes to place r.
void stage(Queue& queue, const Staging& staging, const int* places, const Staged& out);
/// Puts the first `columns` of each head of each row at their place: head by head, each from an
/// octet on. The rest of a head is copied to the end of that head of `passed`.
void stage_heads(Queue& queue, Rows in, int heads, int columns, Rows passed, const Staged& out);
/// For tiles of one place.
void multiply_lone(Queue& queue, const Product& product);
/// For tiles of 8 or 32 places, with the same bits.
void multiply_mma(Queue& queue, const Product& product);
/// Whether `multiply_wgmma` gives tiles of 32 the bits of `multiply_mma`, and sooner.
bool suits_wgmma(const Gpu& gpu, const Matrix& matrix);
/// For quantized targets, and tiles of 32 or, with no splits, of `kWideTile`.
void multiply_wgmma(Queue& queue, const Product& product);
/// `gate = activation(gate, up)`
void activate(Queue& queue, Activation activation, Rows gate, Rows up);

// Experts

/// `out = residual + scale × Σ weight × result`, in slot order.
struct Mixing {
  Slots slots;
  const int* places;  ///< of the results; null if they are in slot order
  Rows results;
  Rows weights;
  Rows residual;
  float scale;
  Rows out;
};

/// The products that are done in f32. Either may be left out.
struct Scoring {
  Operand in;
  Rows router;
  const float* bias = nullptr;
  Rows logits;
  const float* share = nullptr;  ///< see `Ffn`
  float* shares = nullptr;       ///< its sigmoid, for each row
};

/// The results can be read from the start by all kernels but the next.
void score_experts(Queue& queue, const Scoring& job);
void choose_experts(Queue& queue, const Choice& choice);
void group_slots(Queue& queue, const Slots& slots, int tile_width, const Grouping& out);
void mix_experts(Queue& queue, const Mixing& mixing);

// Attention

constexpr int kMostHeadDim = 512;
constexpr int kMostLatentDim = 576;

/// One layer's cache, as [page][head][keys, values]. See kernels/page.cuh.
struct Pages {
  std::byte* data = nullptr;
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  bool q8_keys = false;
  bool q8_values = false;
  bool windowed = false;
  bool latent = false;  ///< the keys serve as the values too

  /// Heads are filled up with zeros to this width.
  constexpr int dim() const {
    const int wider = key_dim > value_dim ? key_dim : value_dim;
    if (wider <= 128) return wider <= 64 ? 64 : 128;
    return wider <= 256 ? 256 : wider <= kMostHeadDim ? kMostHeadDim : kMostLatentDim;
  }
  constexpr int bytes_of(bool q8) const { return kPageTokens * dim() / 32 * (q8 ? 34 : 64); }
  constexpr int values_at() const { return latent ? 0 : bytes_of(q8_keys); }
  constexpr int64_t head_bytes() const { return values_at() + bytes_of(q8_values); }
  constexpr int64_t page_bytes() const { return heads * head_bytes(); }
  constexpr std::byte* keys(int page, int head) const {
    return data + page * page_bytes() + head * head_bytes();
  }
  constexpr std::byte* values(int page, int head) const { return keys(page, head) + values_at(); }

  constexpr int page_of(const TokenEntry& token) const {
    return windowed ? token.window_page : token.page;
  }
  constexpr int list_of(const SpanEntry& span) const {
    return windowed ? span.window_pages_at : span.pages_at;
  }
};

/// What attention sums up, of heads that are stored `dim` wide.
constexpr int summed_dims(int dim) { return dim < kMostHeadDim ? dim : kMostHeadDim; }

struct Rotation {
  StepView step;
  Rows queries;
  Rows keys;  ///< none to store nothing
  Rows values;
  const float* query_norm;
  const float* key_norm;
  float epsilon;
  const double* frequencies;
  int pairs;
  bool adjacent;
  float magnitude;
  Pages cache;
  Rows out;
};

/// A generated token's pages are split among blocks if they are more than this.
constexpr int kPagesPerSplit = 6;
constexpr int kMostSplits = 64;
/// A prompt's positions are summed up in segments of so many, which are then joined in order.
constexpr int kSegmentPositions = 2048;
/// The query heads of a generated token that one block has.
constexpr int kBlockQueries = 8;
/// The widest heads that a generated token's attention can rotate.
constexpr int kMostRotatedWithin = 256;

struct Attending {
  StepView step;
  int spans;
  int longest_span;
  Rows queries;
  Pages cache;
  int heads;
  float scale;
  int window;
  float soft_cap;
  const float* slopes;
  const float* sinks;
  Rows gate;  ///< if there is one, the result is multiplied by its sigmoid
  Rows out;
  int most_splits;  ///< of a prompt, its segments
  float* partials;  ///< [token][head][split][`partial_floats`]; null if no span is split

  /// A weighted sum of values, the best score and the sum of the weights, filled up to fours.
  constexpr int partial_floats() const { return summed_dims(cache.dim()) + 4; }
};

void rope_store(Queue& queue, const Rotation& job);
void attend_prompt(Queue& queue, const Attending& attending);
/// Does the `rotation` first, if there is one. No token may then see another of the step.
void attend_generated(Queue& queue, const Attending& job, const Rotation* rotation);

// Recurrence

/// One layer's state.
struct States {
  float* data = nullptr;
  int64_t floats = 0;

  constexpr float* operator[](int slot) const { return data + slot * floats; }
};

/// The spans of a pass.
struct Runs {
  const SpanEntry* spans;
  int count;
  int longest;
};

/// See `Conv`. Its state is [tap][column].
struct Convolving {
  Rows in;
  Rows weights;
  States states;
  Rows out;
};

/// See `DeltaScan`. Its state is [value head][key dimension][value dimension].
struct Scanning {
  DeltaScan::Heads heads;
  Rows in;
  Rows decay;
  Rows strength;
  const float* rate;
  const float* decay_bias;
  float epsilon;
  States states;
  Rows out;
};

/// `out = residual + scale × norm`, or `scale × norm × silu(gate)`.
struct Norming {
  Operand in;
  int stretch;
  Rows residual;
  float scale;
  Rows gate;
  Rows out;
};

/// A convolution, its scan and a gated norm of each head, of which only the last writes its result.
struct DeltaNet {
  static constexpr int kTaps = 4;
  static constexpr int kDim = 128;

  Convolving conv;
  Scanning scan;
  Norming norm;
  unsigned* readers;  ///< zeros, for each slot and key head
};

void convolve(Queue& queue, const Runs& runs, const Convolving& job);
void delta_scan(Queue& queue, const Runs& runs, const Scanning& job);
/// For generated tokens.
void delta_net(Queue& queue, const Runs& runs, const DeltaNet& job);

// Rows

void embed(Queue& queue, const StepView& step, const Matrix& table, float scale, Rows out);
void norm(Queue& queue, const Norming& job);
void pointwise(Queue& queue, const Pointwise& op, Rows left, Rows right, Rows out);
void select_rows(Queue& queue, const StepView& step, Rows in, Rows out);
/// From pinned memory. Both ends have room for whole 16 bytes.
void take_from_host(cudaStream_t stream, std::byte* to, const std::byte* from, int bytes);
/// Does nothing but note the time.
void end_step(Queue& queue);

// Sampling

/// Tokens whose best is noted, so that the best few of all can be found without reading the rest.
constexpr int kSegment = 256;

struct Drawing {
  StepView step;
  Rows logits;
  // Scratch, for each row:
  uint32_t* orders;      ///< for each token of whole segments
  uint64_t* leaders;     ///< for each segment
  uint64_t* candidates;  ///< for each token of whole segments

  constexpr int segments() const { return ceil_div(logits.width, kSegment); }
};

void rank_tokens(Queue& queue, const Drawing& drawing);
void draw_tokens(Queue& queue, const Drawing& drawing);

// Probes of the hardware's limits

/// Returns the bytes that it reads.
double read_memory(Queue& queue, std::byte* zeros, int64_t bytes);
/// Returns its multiply-adds.
double exercise_tensor_cores(Queue& queue, std::byte* scratch);

}  // namespace quern::cuda
