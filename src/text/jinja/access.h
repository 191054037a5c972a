// Reaching into values. What is missing is undefined; reaching into the undefined is an error.
#pragma once

#include "text/jinja/value.h"

namespace quern::jinja {

/// `value.name`: a method, or else an item.
Value attribute(const Value& value, const Value& name);

/// `value[key]`: an item, or else a method.
Value item(const Value& value, const Value& key);

Value slice(const Value& value, const Value& start, const Value& stop, const Value& step);

/// What a loop over the value visits, which is the value itself if it is a list.
Value to_list(const Value& value);

/// A mapping's keys and values, as tuples.
Values pairs(const Value& mapping);

/// Stores a mapping's entries, or a list's pairs, in `mapping`.
void update(const Value& mapping, const Value& entries);

int64_t length(const Value& value);

}  // namespace quern::jinja
