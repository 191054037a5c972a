def test_the_gem(ruby, root, model, tiny):
    done = ruby(root / "tests/bindings/quern_test.rb", env={"MODEL": model, "TINY": tiny})
    assert " 0 failures, 0 errors, 0 skips" in done.stdout


def test_200_rounds_of_load_and_close_leave_memory_flat(ruby, tiny):
    # In a process of its own, since Linux may fill another model's huge pages at any time.
    script = """
        [100, 200].each do |rounds|
          rounds.times do
            Quern::Model.open(ARGV[0], context: 256) { _1.generate("a", max_tokens: 2) }
            GC.start(full_mark: false)
          end
          puts File.read("/proc/self/status")[/VmRSS:\\s*(\\d+)/, 1]
        end"""
    before, after = map(int, ruby("-rquern", "-e", script, tiny).stdout.split())
    print(f"{before} KiB resident before, {after} after")
    assert after - before < 1024
