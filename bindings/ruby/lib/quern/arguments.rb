# frozen_string_literal: true

require "json"

module Quern
  # Checks Ruby's values and turns them into C's. Fiddle would cut a number that is too large.
  class Arguments
    INTEGER = (-2**31...2**31)
    LOAD_OPTIONS = {
      device: :string, type: :string, cache_type_k: :string, cache_type_v: :string,
      chat_template: :string, threads: :integer, context: :integer, sequences: :integer,
      cache_tokens: :integer, memory: :unsigned, gpu_memory: :unsigned
    }.freeze
    OPTIONS = {
      max_tokens: :integer, temperature: :float, seed: :unsigned, stop: :stop, json_schema: :schema,
      grammar: :string, top_k: :integer, top_p: :float, min_p: :float, repeat_penalty: :float,
      presence_penalty: :float, frequency_penalty: :float, repeat_last_n: :integer
    }.freeze

    class << self
      # Text in any encoding, as UTF-8. Bytes of no encoding are taken to be UTF-8.
      def text(value)
        text = String.try_convert(value) or raise TypeError, "expected a String, not #{value.class}"
        unlabelled = [Encoding::BINARY, Encoding::US_ASCII].include?(text.encoding)
        text = unlabelled ? text.dup.force_encoding("UTF-8") : text.encode("UTF-8")
        text.valid_encoding? ? text : raise(ArgumentError, "the text is not valid UTF-8")
      end

      def integer(name, value, range = INTEGER)
        raise TypeError, "#{name} must be an Integer, not #{value.class}" unless value in Integer
        raise ArgumentError, "#{name} is #{value}, which is out of range" unless range.cover?(value)

        value
      end

      # Their address and their count.
      def tokens(ids)
        list = Array.try_convert(ids) or raise TypeError, "expected an Array, not #{ids.class}"
        bytes = list.map { integer("a token", _1) }.pack("l*")
        [Native.copy(bytes), bytes.bytesize / 4]
      end

      def request(conversation)
        case conversation
        when String then { messages: [{ role: "user", content: text(conversation) }] }
        when Array then { messages: conversation }
        when Hash then conversation
        else raise TypeError, "expected a String, messages or a request, not #{conversation.class}"
        end
      end

      def json(value)
        JSON.generate(value, max_nesting: 128)
      rescue JSON::JSONError, EncodingError => e
        raise ArgumentError, e.message
      end
    end

    # Yields a zeroed struct to get its defaults, then sets `options` in it.
    def initialize(layout, kinds, options)
      @memory = Native.copy("\0" * layout.size)
      @struct = layout.new(@memory)
      @strings = []
      yield @struct, layout.size
      options.each do |name, value|
        kind = kinds.fetch(name) { raise ArgumentError, "unknown keyword: #{name.inspect}" }
        @struct[name.to_s] = send(kind, name, value) unless value.nil?
      end
    end

    # The struct's address. It keeps the strings alive that the struct points to.
    def to_ptr = @memory.tap { _1.instance_variable_set(:@strings, @strings) }

    private

    def integer(name, value) = Arguments.integer(name, value)
    def unsigned(name, value) = Arguments.integer(name, value, 0...2**64)
    def schema(name, value) = string(name, value.is_a?(String) ? value : Arguments.json(value))

    def float(name, value)
      value.is_a?(Numeric) ? value.to_f : raise(TypeError, "#{name} must be a number")
    end

    def string(name, value)
      text = Arguments.text(value.is_a?(Symbol) ? value.name : value)
      raise ArgumentError, "#{name} contains a null byte" if text.include?("\0")

      keep(text)
    end

    def stop(name, value)
      stops = Array(value)
      @struct.stop_count = stops.size
      keep(stops.map { string(name, _1) }.pack("J*"))
    end

    def keep(bytes) = @strings.push(Native.copy(bytes)).last.to_i
  end
end
