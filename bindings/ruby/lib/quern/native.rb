# frozen_string_literal: true

require "fiddle/import"

module Quern
  # The C interface of quern.h. Fiddle lets other threads run during each call.
  module Native
    extend Fiddle::Importer

    # Ruby interrupts a thread only between native calls, so none waits longer than so many
    # milliseconds.
    PATIENCE = 100
    ERRORS = { 2 => ArgumentError, 3 => ClosedError, 4 => NoMemoryError }.freeze
    PENDING = 1

    _, library = $LOAD_PATH.resolve_feature_path("quern/libquern.so")
    dlload library || raise(LoadError, "Quern's native library is not built; use gem install")

    extern "char* quern_version()"
    extern "char* quern_last_error()"
    extern "void quern_free(void*)"
    extern "int quern_load_start(void*, void*, void*)"
    extern "int quern_load_wait(void*, int)"
    extern "void quern_model_close(void*)"
    extern "void quern_model_free(void*)"
    extern "int quern_model_info(void*, void*)"
    extern "int quern_model_notes(void*, void*)"
    extern "int quern_tokenize(void*, void*, size_t, unsigned int, void*, void*)"
    extern "int quern_detokenize(void*, void*, size_t, void*, void*)"
    extern "int quern_template(void*, void*, void*, void*)"
    extern "int quern_options_init(void*, void*, size_t)"
    extern "int quern_generate(void*, void*, size_t, void*, void*)"
    extern "int quern_chat_request(void*, void*, void*, void*)"
    extern "int quern_stream_next(void*, int, void*)"
    extern "int quern_stream_wait(void*, int, void*)"
    extern "void quern_stream_cancel(void*)"
    extern "void quern_stream_free(void*)"

    LoadOptions = struct ["size_t size", "char* device", "char* type", "char* cache_type_k",
                          "char* cache_type_v", "char* chat_template", "int threads",
                          "int context", "int sequences", "int cache_tokens",
                          "unsigned long long memory", "unsigned long long gpu_memory"]
    Options = struct ["size_t size", "unsigned long long seed", "int max_tokens",
                      "float temperature", "int top_k", "float top_p", "float min_p",
                      "float repeat_penalty", "float presence_penalty", "float frequency_penalty",
                      "int repeat_last_n", "unsigned int stop_count", "void* stop",
                      "char* json_schema", "char* grammar"]
    # What comes back is unpacked in one go, since that happens for every token.
    Info = Struct.new(:architecture, :device, :vocabulary, :context, :sequences) do
      def self.at(address) = new(*Native.read(address, 28).unpack("J2l3"))
    end
    Output = Struct.new(:content, :content_size, :reasoning, :reasoning_size, :calls, :call_count,
                        :tokens, :token_count, :logits, :logit_rows, :seed, :finish,
                        :prompt_tokens, :cached_tokens) do
      def self.at(address) = new(*Native.read(address, 100).unpack("J10Ql3"))
      def content_text = Native.read(content, content_size)
      def reasoning_text = Native.read(reasoning, reasoning_size)
      def call_texts = Native.read(calls, call_count * 16).unpack("J*").map { Native.string(_1) }
      def ids = Native.read(tokens, token_count * 4).unpack("l*")
    end

    module_function

    # Calls quern_NAME. False if the time ran out; an error is raised.
    def call(name, *arguments)
      status = send("quern_#{name}", *arguments)
      return status.zero? if status <= PENDING

      raise ERRORS.fetch(status, Error), string(quern_last_error)
    end

    # Calls a function whose last `count` parameters get an address or a size each, and returns
    # those. Nil if the time ran out.
    def results(count, name, *arguments)
      Fiddle::Pointer.malloc(8 * count, Fiddle::RUBY_FREE) do |slots|
        places = Array.new(count) { slots + 8 * _1 }
        slots.to_str.unpack("J*") if call(name, *arguments, *places)
      end
    end

    # A handle that the garbage collector frees. The library allows any order.
    def handle(free, name, *arguments)
      Thread.handle_interrupt(Object => :never) do
        Fiddle::Pointer.new(results(1, name, *arguments).first, 0, self["quern_#{free}_free"])
      end
    end

    # The bytes of an array or string that a function returns with its length.
    def take(width, name, *arguments)
      address, count = results(2, name, *arguments)
      read(address, count * width)
    ensure
      quern_free(address) if address
    end

    def read(address, size)
      (size.zero? ? +"" : Fiddle::Pointer.new(address)[0, size]).force_encoding("UTF-8")
    end

    def string(address) = Fiddle::Pointer.new(address.to_i).to_s.force_encoding("UTF-8").scrub

    # A copy with a NUL after it, which no other thread changes and no compaction moves.
    def copy(bytes)
      Fiddle::Pointer.malloc(bytes.bytesize + 1, Fiddle::RUBY_FREE).tap do |memory|
        memory[0, memory.size] = bytes.b << 0
      end
    end

    def warn_of_notes(model)
      lines, = results(1, :model_notes, model)
      string(lines).each_line { warn "quern: #{_1}" }
    ensure
      quern_free(lines) if lines
    end
  end
end
