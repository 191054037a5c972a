// All that the program prints. Text on its way to a terminal loses its control characters here, so
// that no model or file can send the terminal commands.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/report.h"

namespace quern::cli {

/// Fills the place of a closed standard stream, which the next file to be opened would take.
void reserve_standard_streams();

/// Writes results to standard output, unbuffered. Throws if they cannot be written.
void print(std::string_view text);

/// Writes to standard error.
void print_aside(std::string_view text);

/// Writes "quern: LINE" to standard error, as one line.
void note(std::string_view line) noexcept;

/// Draws a bar, if standard error is a terminal. Whatever is printed next takes its place.
void show_progress(std::string_view what, uint64_t done, uint64_t total);

/// Prints notes, shows progress, and cancels the job when asked to stop.
Reporter console_reporter();

using Row = std::vector<std::string>;

/// Lines up columns. `alignment` has '<' or '>' for each. With `markdown`, the first row is a
/// header.
std::string format_table(const std::vector<Row>& rows, std::string_view alignment,
                         bool markdown = false);

}  // namespace quern::cli
