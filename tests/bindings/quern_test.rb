# frozen_string_literal: true

require "minitest/autorun"
require "pathname"
require "quern"
require "timeout"

class QuernTest < Minitest::Test
  SMOL = Quern::Model.new(Pathname(ENV.fetch("MODEL")), context: 512)
  TINY = ENV.fetch("TINY")
  HELLO = [{ role: "user", content: "Hello" }].freeze

  def endless = (@endless ||= Quern::Model.new(TINY, device: :cpu, threads: 1))
  def teardown = @endless&.close

  def test_every_option_means_what_the_command_lines_does
    options = { temperature: 1.3, top_k: 30, top_p: 0.9, min_p: 0.01, seed: 2**63 + 5,
                repeat_penalty: 1.2, presence_penalty: 0.3, frequency_penalty: 0.7,
                repeat_last_n: 9 }
    flags = options.map { |name, value| "--#{name.name.tr("_", "-")}=#{value}" }
    printed = IO.popen(["#{ENV.fetch("QUERN_PACKAGES")}/wheel/bin/quern", "run", ENV.fetch("MODEL"),
                        "--raw", "-p", "Once upon", "-n", "40", *flags],
                       encoding: "UTF-8", err: File::NULL, &:read)
    answer = SMOL.answer("Once upon", max_tokens: 40, **options)
    assert_equal [printed, 2**63 + 5], ["#{answer.content}\n", answer.seed]
  end

  def test_text_in_any_encoding
    text = "naïve\0 café"
    assert_equal text, SMOL.detokenize(SMOL.tokenize(text))
    [text.encode("ISO-8859-1"), text.encode("UTF-16LE"), text.b].each do |other|
      assert_equal SMOL.tokenize(text), SMOL.tokenize(other)
      assert_equal SMOL.template(text), SMOL.template([{ role: :user, content: other }])
    end
    assert_equal "", SMOL.detokenize(SMOL.tokenize(""))
  end

  def test_block_and_enumerator
    options = { temperature: 0, stop: [" six", "never"] }
    pieces = []
    answer = SMOL.stream("One, two, three,", **options) { pieces << _1 }
    assert_equal [" four, five,", :stop], [answer.content, answer.finish]
    assert_equal answer.content, pieces.join
    assert_equal answer.content, SMOL.stream("One, two, three,", **options).to_a.join
    stream = SMOL.stream("One, two, three,", **options)
    text = +""
    text << stream.next while text.size < answer.content.size
    assert_equal answer.content, text
    assert_raises(StopIteration) { stream.next }
  end

  def test_schemas_and_tools
    schema = { type: "object", properties: { sure: { type: "boolean" } }, required: ["sure"],
               additionalProperties: false }
    assert_equal ["sure"], JSON.parse(SMOL.chat("Is ice cold?", json_schema: schema, seed: 1)).keys
    request = { messages: HELLO, tool_choice: { function: { name: "confirm" } },
                tools: [{ type: "function", function: { name: "confirm", parameters: schema } }] }
    calls = SMOL.answer(request, seed: 1).tool_calls
    assert_equal [["confirm", ["sure"]]], calls.map { [_1.name, _1.arguments.keys] }
  end

  def test_leaving_early_ends_the_answer
    stream = endless.stream("a")
    assert_equal 3, stream.first(3).size
    assert_equal :cancelled, stream.wait.finish
    stream = endless.stream("a")
    assert_raises(Timeout::Error) { Timeout.timeout(0.05) { stream.wait } }
    assert_equal :cancelled, stream.wait.finish
  end

  def test_other_threads_keep_running
    worker = Thread.new { endless.generate("a") }
    worker.report_on_exception = false
    start = Time.now
    50.times { sleep 0.001 }
    assert_operator Time.now - start, :<, 2
    endless.close
    assert_raises(Quern::ClosedError) { worker.join }
    assert_raises(Quern::ClosedError) { endless.tokenize("a") }
  end

  def test_company_changes_no_answer
    ask = ->(number) { endless.generate("prompt #{number}", max_tokens: 20, seed: 3) }
    alone = Array.new(8, &ask)
    assert_equal alone, Array.new(8) { |number| Thread.new { ask.call(number) } }.map(&:value)
  end

  def test_garbage_collection_at_any_moment_and_in_any_order
    options = { max_tokens: 4, seed: 1, stop: %w[never ever] }
    expected = endless.generate("a", **options)
    threads = Dir.children("/proc/self/task").size
    GC.stress = true
    stream = Quern::Model.new(TINY, device: "cpu", threads: 1).stream("a", **options)
    GC.stress = false
    20.times { Quern::Model.new(TINY, threads: 1).stream("a") }
    GC.verify_compaction_references(toward: :empty)
    assert_equal expected, stream.wait.content
    # Each model has a thread, and a stale word on the stack may keep a few models alive.
    assert_operator Dir.children("/proc/self/task").size - threads, :<, 6
  end

  def test_a_budget_is_honoured
    Quern::Model.open(TINY, memory: 8 << 30, gpu_memory: 8 << 30) { _1.generate("a", max_tokens: 1) }
    error = assert_raises(Quern::Error) { Quern::Model.new(TINY, device: :cpu, memory: 1000) }
    assert_match(/--memory leaves/, error.message)
  end

  def test_the_child_of_a_fork_is_refused_and_does_not_hang
    endless
    child = fork do
      endless.generate("a")
    rescue Quern::ClosedError
      endless.close
      exit!(true)
    ensure
      exit!(false)
    end
    assert_predicate Process.wait2(child).last, :success?
  end

  def test_huge_pages_are_left_as_ruby_set_them
    assert_raises(Quern::Error) { Quern::Model.new("no.gguf") }
    assert_match(/^THP_enabled:\s*0$/, File.read("/proc/self/status"))
  end

  def test_notes_are_warnings
    assert_output("", /\Aquern: an answer was cut off/) do
      Quern::Model.open(TINY, context: 8) { _1.generate("a") }
    end
  end

  def test_bad_input
    [[257], [2**32 + 1], [], "\xff"].each do |bad|
      assert_raises(ArgumentError) { endless.generate(bad) }
    end
    [nil, 1, [1.0], HELLO].each { |bad| assert_raises(TypeError) { endless.generate(bad) } }
    [{ temp: 1 }, { temperature: -1 }, { max_tokens: 2**32 + 1 }, { seed: -1 }, { stop: "" },
     { stop: "a\0b" }, { grammar: "root ::= (" }].each do |bad|
      assert_raises(ArgumentError) { endless.stream("a", **bad) }
    end
    [{ temperature: "1" }, { max_tokens: 1.5 }, { stop: [1] }].each do |bad|
      assert_raises(TypeError) { endless.stream("a", **bad) }
    end
    assert_raises(ArgumentError) { SMOL.chat([{ role: "user", content: "\xff" }]) }
    assert_raises(ArgumentError) { Quern::Model.new("a\0.gguf") }
    assert_match "no.gguf", assert_raises(Quern::Error) { Quern::Model.new("no.gguf") }.message
  end
end
