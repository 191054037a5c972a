// quern._native: the C interface, call for call. quern/model.py makes it pleasant.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "gil.h"
#include "ops.h"
#include "quern/quern.h"

namespace nb = nanobind;

namespace quern::python {
namespace {

using Tokens = std::vector<quern_token>;
using Text = std::optional<std::string>;

template <typename T, auto Free>
using Owned = std::unique_ptr<T, decltype([](T* pointer) { Free(pointer); })>;

/// Calls the C interface without the GIL. False if the time ran out; an error is raised.
template <typename Function, typename... Arguments>
bool call(Function function, Arguments... arguments) {
  const quern_status status = [&] {
    const ReleasedGil released;
    return function(arguments...);
  }();
  if (status == QUERN_OK || status == QUERN_PENDING) return status == QUERN_OK;
  const std::string_view message = quern_last_error();
  const nb::object type = status == QUERN_FAILED ? nb::module_::import_("quern").attr("Error")
                          : status == QUERN_OUT_OF_MEMORY ? nb::borrow(PyExc_MemoryError)
                                                          : nb::borrow(PyExc_ValueError);
  // A message may name a file, whose name need not be UTF-8.
  const auto text = nb::steal(PyUnicode_DecodeUTF8(message.data(), message.size(), "replace"));
  PyErr_SetObject(type.ptr(), text.ptr());
  throw nb::python_error();
}

const char* c_string(const std::string& text) {
  if (text.find('\0') != std::string::npos) throw nb::value_error("embedded null character");
  return text.c_str();
}

const char* c_string(const Text& text) { return text ? c_string(*text) : nullptr; }

nb::bytes take_bytes(char* text, size_t size) {
  const Owned<char, quern_free> owner(text);
  return nb::bytes(text, size);
}

/// Options that own their strings.
struct LoadOptions : quern_load_options {
  LoadOptions() : quern_load_options{.size = sizeof(quern_load_options)} {}

  const quern_load_options* finished() {
    device = c_string(device_text);
    type = c_string(type_text);
    cache_type_k = c_string(key_text);
    cache_type_v = c_string(value_text);
    chat_template = c_string(template_text);
    return this;
  }

  Text device_text, type_text, key_text, value_text, template_text;
};

struct Options : quern_options {
  const quern_options* finished() {
    pointers.clear();
    for (const std::string& text : stops) pointers.push_back(c_string(text));
    stop = pointers.data();
    stop_count = pointers.size();
    json_schema = c_string(schema_text);
    grammar = c_string(grammar_text);
    return this;
  }

  std::vector<std::string> stops;
  std::vector<const char*> pointers;
  Text schema_text, grammar_text;
};

struct Stream {
  explicit Stream(quern_stream* stream) : handle(stream) {}

  /// The output, or None if the time ran out.
  nb::object read(bool to_the_end, int timeout) const {
    const quern_output* output = nullptr;
    if (!call(to_the_end ? quern_stream_wait : quern_stream_next, handle.get(), timeout, &output)) {
      return nb::none();
    }
    nb::list calls;
    for (size_t i = 0; i < output->call_count; ++i) {
      calls.append(nb::make_tuple(output->calls[i].name, output->calls[i].arguments));
    }
    return nb::make_tuple(std::string_view(output->content, output->content_size),
                          std::string_view(output->reasoning, output->reasoning_size), calls,
                          Tokens(output->tokens, output->tokens + output->token_count),
                          static_cast<int>(output->finish), output->seed, output->prompt_tokens,
                          output->cached_tokens);
  }

  /// Of a finished stream, which the array keeps alive.
  auto logits(size_t vocabulary) const {
    const quern_output* output = nullptr;
    call(quern_stream_wait, handle.get(), QUERN_FOREVER, &output);
    return nb::ndarray<nb::numpy, float>(const_cast<float*>(output->logits),
                                         {output->logit_rows, vocabulary}, nb::find(this));
  }

  Owned<quern_stream, quern_stream_free> handle;
};

struct Model {
  Model(const nb::bytes& name, LoadOptions& options) {
    quern_model* model = nullptr;
    call(quern_load_start, c_string(std::string(name.c_str(), name.size())), options.finished(),
         &model);
    handle.reset(model);
  }

  nb::tuple info() const {
    const quern_info* info = nullptr;
    call(quern_model_info, handle.get(), &info);
    return nb::make_tuple(info->architecture, info->device, info->vocabulary, info->context,
                          info->sequences);
  }

  nb::bytes notes() const {
    char* lines = nullptr;
    call(quern_model_notes, handle.get(), &lines);
    return take_bytes(lines, std::string_view(lines).size());
  }

  Tokens tokenize(const nb::bytes& text, bool add_bos, bool parse_special) const {
    quern_token* tokens = nullptr;
    size_t count = 0;
    call(quern_tokenize, handle.get(), text.c_str(), text.size(),
         (add_bos ? QUERN_ADD_BOS : 0) | (parse_special ? QUERN_PARSE_SPECIAL : 0), &tokens,
         &count);
    const Owned<quern_token, quern_free> owner(tokens);
    return {tokens, tokens + count};
  }

  template <typename Function, typename... Arguments>
  nb::bytes text(Function function, Arguments... arguments) const {
    char* text = nullptr;
    size_t size = 0;
    call(function, handle.get(), arguments..., &text, &size);
    return take_bytes(text, size);
  }

  template <typename Function, typename... Arguments>
  Stream start(Function function, Arguments... arguments) const {
    quern_stream* stream = nullptr;
    call(function, handle.get(), arguments..., &stream);
    return Stream(stream);
  }

  Options options() const {
    Options options{};
    call(quern_options_init, handle.get(), &options, sizeof(quern_options));
    return options;
  }

  Owned<quern_model, quern_model_free> handle;
};

void bind_options(nb::module_& module) {
  nb::class_<LoadOptions>(module, "LoadOptions")
      .def(nb::init<>())
      .def_rw("device", &LoadOptions::device_text)
      .def_rw("type", &LoadOptions::type_text)
      .def_rw("cache_type_k", &LoadOptions::key_text)
      .def_rw("cache_type_v", &LoadOptions::value_text)
      .def_rw("chat_template", &LoadOptions::template_text)
      .def_rw("threads", &LoadOptions::threads)
      .def_rw("context", &LoadOptions::context)
      .def_rw("sequences", &LoadOptions::sequences)
      .def_rw("cache_tokens", &LoadOptions::cache_tokens)
      .def_rw("memory", &LoadOptions::memory)
      .def_rw("gpu_memory", &LoadOptions::gpu_memory);
  nb::class_<Options>(module, "Options")
      .def_rw("seed", &Options::seed)
      .def_rw("max_tokens", &Options::max_tokens)
      .def_rw("temperature", &Options::temperature)
      .def_rw("top_k", &Options::top_k)
      .def_rw("top_p", &Options::top_p)
      .def_rw("min_p", &Options::min_p)
      .def_rw("repeat_penalty", &Options::repeat_penalty)
      .def_rw("presence_penalty", &Options::presence_penalty)
      .def_rw("frequency_penalty", &Options::frequency_penalty)
      .def_rw("repeat_last_n", &Options::repeat_last_n)
      .def_rw("stop", &Options::stops)
      .def_rw("json_schema", &Options::schema_text)
      .def_rw("grammar", &Options::grammar_text);
}

void bind_model(nb::module_& module) {
  using Self = const Model&;
  nb::class_<Stream>(module, "Stream")
      .def("read", &Stream::read)
      .def("logits", &Stream::logits)
      .def("cancel", [](const Stream& self) { quern_stream_cancel(self.handle.get()); });
  nb::class_<Model>(module, "Model")
      .def(nb::init<const nb::bytes&, LoadOptions&>())
      .def("wait",
           [](Self self, int timeout) { return call(quern_load_wait, self.handle.get(), timeout); })
      .def(
          "close", [](Self self) { quern_model_close(self.handle.get()); },
          nb::call_guard<ReleasedGil>())
      .def("info", &Model::info)
      .def("notes", &Model::notes)
      .def("options", &Model::options)
      .def("tokenize", &Model::tokenize)
      .def("detokenize",
           [](Self self, const Tokens& tokens) {
             return self.text(quern_detokenize, tokens.data(), tokens.size());
           })
      .def("template",
           [](Self self, const nb::bytes& json) { return self.text(quern_template, json.c_str()); })
      .def("generate",
           [](Self self, const Tokens& prompt, Options& options) {
             return self.start(quern_generate, prompt.data(), prompt.size(), options.finished());
           })
      .def("chat",
           [](Self self, const nb::bytes& json, Options& options) {
             return self.start(quern_chat_request, json.c_str(), options.finished());
           })
      .def("logits", [](Self self, const Tokens& tokens, size_t first) {
        return self.start(quern_logits, tokens.data(), tokens.size(), first);
      });
}

}  // namespace
}  // namespace quern::python

NB_MODULE(_native, module) {
  // A daemon thread may hold a model to the very end.
  nb::set_leak_warnings(false);
  module.def("version", quern_version);
  quern::python::bind_options(module);
  quern::python::bind_model(module);
  quern::python::bind_ops();
}
