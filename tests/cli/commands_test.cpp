#include <nlohmann/json.hpp>

#include "cli/program.h"
#include "engine/devices.h"
#include "engine/scoring.h"
#include "support/tiny_model.h"

namespace quern::cli {
namespace {

using Json = nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr std::string_view kMark = "\xEF\xBB\xBF";

TEST_F(Cli, EveryCommandHasHelp) {
  const std::string overview = output({"--help"});
  for (const std::string name :
       {"run", "pull", "list", "rm", "convert", "inspect", "bench", "perplexity", "logits",
        "tokenize", "template", "devices", "selftest"}) {
    EXPECT_THAT(overview, HasSubstr("\n  " + name + " "));
    EXPECT_THAT(output({name, "--help"}), HasSubstr("Usage: quern " + name));
  }
  EXPECT_THAT(output({"help", "run"}), HasSubstr("-ctk, --cache-type-k TYPE"));
  EXPECT_THAT(output({"--version"}), ContainsRegex("^quern [0-9]+\\.[0-9]+\\.[0-9]+\n$"));
}

TEST_F(Cli, RunGivesOneAnswerHoweverThePromptArrives) {
  const Arguments run = {"run", model, "--temp", "0", "-n", "24"};
  const Outcome typed = quern(run + Arguments{"-p", "one\ntwo"});
  EXPECT_EQ(typed.status, 0);
  EXPECT_GT(typed.out.size(), 8);
  EXPECT_THAT(typed.err, AllOf(HasSubstr(" on " + device_names().front() + " "),
                               HasSubstr("answer 24 tokens"), Not(HasSubstr("\r"))));
  EXPECT_NE(output(run + Arguments{"-p", "one\ntwelve"}), typed.out);
  for (const std::string& text : {std::string("one\ntwo"), std::string("one\ntwo\n"),
                                  std::string(kMark) + "one\r\ntwo\r\n"}) {
    EXPECT_EQ(output(run + Arguments{"-f", home.write("prompt", text)}), typed.out);
    EXPECT_EQ(output(run, {.input = text}), typed.out);
  }
  EXPECT_THAT(quern(run + Arguments{"-p", "a"}, {.input = "b"}).err, HasSubstr("is not read"));
}

TEST_F(Cli, RunUsesTheTemplateUnlessRaw) {
  const auto prompt_tokens = [&](const Arguments& more) {
    const std::string err = quern(Arguments{"run", model, "-n", "1"} + more).err;
    return std::stoi(err.substr(err.find("prompt ") + 7));
  };
  // BOS, the space that SentencePiece puts first, and the letters.
  EXPECT_EQ(prompt_tokens({"--raw", "-p", "abc"}), 5);
  EXPECT_EQ(prompt_tokens({"--raw", "-p", "<|im_end|>"}), 2);
  EXPECT_EQ(prompt_tokens({"--raw", "-p", "<|im_end|>", "--no-parse-special"}), 12);
  const int chat = prompt_tokens({"-p", "abcdefghij"});
  EXPECT_GT(chat, 25);
  EXPECT_EQ(prompt_tokens({"-p", "<|im_end|>"}), chat);
  EXPECT_GT(prompt_tokens({"-p", "abcdefghij", "-sys", "be brief"}), chat + 8);
  const std::string bare = home.write("bare.jinja", "{{ messages[0].content }}");
  EXPECT_EQ(prompt_tokens({"-p", "abc", "--chat-template-file", bare}), 5);
}

TEST_F(Cli, RunSamplesByItsOptions) {
  const Arguments run = {"run", model, "--raw", "-p", "abc", "-n", "32"};
  const std::string greedy = output(run + Arguments{"--temp", "0"});
  const std::string drawn = output(run + Arguments{"--seed", "7"});
  EXPECT_NE(drawn, greedy);
  EXPECT_EQ(output(run + Arguments{"-s", "7", "-t", "1", "-ub", "2"}), drawn);
  EXPECT_NE(output(run + Arguments{"--seed", "8"}), drawn);
  for (const Arguments& narrow : {Arguments{"--top-k", "1"}, {"--top-p", "0"}, {"--min-p", "1"}}) {
    EXPECT_EQ(output(run + narrow), greedy) << narrow[0];
  }

  const Arguments echo = {"run", save("z.gguf", parrot('z', 64)), "-p", "a", "--temp", "0", "-n5"};
  EXPECT_EQ(output(echo), "zzzzz\n");
  EXPECT_EQ(output(echo + Arguments{"--stop", "y", "--stop", "zz"}), "");
  EXPECT_THAT(output(echo + Arguments{"--presence-penalty", "1000"}), Not(HasSubstr("zz")));
}

TEST_F(Cli, TakesTheSpellingsOfLlamaCpp) {
  const Outcome theirs =
      quern({"run",         "-m",  model,    "--prompt", "a",    "-sys", "b",    "--ctx-size=128",
             "--n-predict", "9",   "--seed", "1",        "-ctk", "Q8_0", "-ctv", "q8_0",
             "-dev",        "cpu", "-ngl",   "99",       "-fa",  "on"});
  EXPECT_EQ(theirs.out, output({"run", model, "-p", "a", "--system-prompt", "b", "-n", "9", "-s",
                                "1", "--cache-type-k", "q8_0", "--cache-type-v", "q8_0"}));
  EXPECT_THAT(theirs.err, AllOf(HasSubstr("context 128"), HasSubstr("-ngl has no effect")));
}

TEST_F(Cli, AValueIsNeverTakenForSyntax) {
  for (const std::string text : {"-sys", "--help", "--", "{}", "[a,b]", "%%", "a=b", " a ", ""}) {
    EXPECT_EQ(output({"tokenize", model, "-p", text}), output({"tokenize", model}, {.input = text}))
        << text;
  }
}

TEST_F(Cli, TokenizeReadsTheExactText) {
  const auto ids = [&](const std::string& text, const Arguments& more = {}) {
    return output(Arguments{"tokenize", model, "-f", home.write("text", text)} + more);
  };
  EXPECT_EQ(ids("a\r\nb\n"), "[1, 260, 261, 17, 14, 262, 14]\n");
  EXPECT_EQ(ids(std::string(kMark) + "a"), "[1, 260, 261]\n");
  EXPECT_EQ(ids("", {"--no-bos"}), "[]\n");
  EXPECT_EQ(ids("<|im_end|>", {"--no-bos"}), "[2]\n");
  EXPECT_EQ(Json::parse(ids("<|im_end|>", {"--no-parse-special"})).size(), 12);

  const std::string vocabulary = save("vocabulary.gguf", {TinyModel{}.file().metadata, {}});
  EXPECT_EQ(output({"tokenize", vocabulary, "-p", "a"}), "[1, 260, 261]\n");
  EXPECT_THAT(output({"inspect", vocabulary}), HasSubstr("287 in all"));
}

TEST_F(Cli, TemplatePrintsThePromptAlone) {
  const std::string body = "{\"messages\":\r\n[{\"role\": \"user\", \"content\": \"a\\r\\nb\"}]}";
  const Arguments command = {"template", model, "--request",
                             home.write("request.json", std::string(kMark) + body)};
  EXPECT_EQ(output(command), "<|im_start|>user\na\r\nb<|im_end|>\n<|im_start|>assistant\n");
  const std::string other =
      home.write("t.jinja", std::string(kMark) + "[\r\n{{ messages[0].role }}]");
  EXPECT_EQ(output(command + Arguments{"--chat-template-file", other}), "[\nuser]");
}

TEST_F(Cli, LogitsAreTheEnginesAsNumPyReadsThem) {
  const std::vector<Token> tokens = {1, 270, 10, 280, 5};
  Engine engine(gguf::open(model), logits_options({}, tokens.size()));
  LogitReader reader(engine, tokens);
  std::string expected = std::string("\x93NUMPY\1\0v\0", 10) +
                         "{'descr': '<f4', 'fortran_order': False, 'shape': (5, 287), }";
  expected.resize(127, ' ');
  expected += '\n';
  for (auto row = reader.next(); !row.empty(); row = reader.next()) {
    expected.append(reinterpret_cast<const char*>(row.data()), row.size_bytes());
  }
  for (const Arguments& more : {Arguments{"--tokens", "1,270,10,280,5"},
                                {"--tokens", "[1, 270, 010, 280, 5]", "--chunk", "2"}}) {
    std::filesystem::remove(home / "out.npy");
    EXPECT_EQ(output(Arguments{"logits", model, "-o", home / "out.npy"} + more), "");
    EXPECT_TRUE(read_file(home / "out.npy", 1 << 20) == expected);
  }
}

TEST_F(Cli, PerplexityComparesWithABaseline) {
  std::string text;
  for (int i = 0; i < 40; ++i) text += "some words\n";
  const Arguments measure = {"perplexity", model, "-c", "64", "-f", home.write("text", text)};
  EXPECT_THAT(output(measure), AllOf(HasSubstr("in 6 windows of 64"), Not(HasSubstr("KL"))));
  EXPECT_THAT(output(measure + Arguments{"--against", model, "--chunks", "2"}),
              AllOf(HasSubstr("in 2 windows"), ContainsRegex("KL divergence +0\\.000000 "),
                    ContainsRegex("top-1 agreement +100\\.00%")));
  const std::string other = save("other.gguf", TinyModel{.seed = 2}.file());
  EXPECT_THAT(output(measure + Arguments{"--against", other}),
              ContainsRegex("KL divergence +[1-9]"));
}

TEST_F(Cli, BenchRunsEachTestOfItsLists) {
  const Arguments bench = {"bench", model, "-r", "2", "-d", "3", "--parallel", "2"};
  const Json results =
      Json::parse(output(bench + Arguments{"-p", "8,16", "-n", "4", "-o", "json", "--limits"}));
  std::vector<std::pair<int, int>> tests;
  for (const Json& result : results) {
    tests.emplace_back(result.at("n_prompt"), result.at("n_gen"));
    const int tokens = 2 * (tests.back().first + tests.back().second);
    const std::vector<double> seconds = result.at("samples_seconds");
    ASSERT_EQ(seconds.size(), 2);
    const double mean = (tokens / seconds[0] + tokens / seconds[1]) / 2;
    EXPECT_NEAR(result.at("avg_ts"), mean, mean * 1e-6);
    EXPECT_GT(result.at("limit_share"), 0);
  }
  EXPECT_EQ(tests, (std::vector<std::pair<int, int>>{{8, 0}, {16, 0}, {0, 4}}));
  EXPECT_THAT(output(bench + Arguments{"-p", "0", "-n", "4", "--device", "reference"}),
              AllOf(HasSubstr("share of the limit"), HasSubstr("| tg4 @ d3 x2 | reference |")));
}

TEST_F(Cli, BenchProfilesEachOperation) {
  const Arguments bench = {"bench", model, "-p", "0", "-n", "2", "--parallel", "3", "--profile"};
  const Json profile = Json::parse(output(bench + Arguments{"-o", "json"})).at(0).at("profile");
  std::map<std::string, Json> entries;
  for (const Json& entry : profile) entries[entry.at("operation")] = entry;
  const Json& ffn = entries.at("ffn f32 64 to 96");
  EXPECT_EQ(ffn.at("count"), 2);
  EXPECT_EQ(ffn.at("bytes"), 2 * 3 * 64 * 96 * 4);
  EXPECT_EQ(ffn.at("macs"), 2 * 3 * 64 * 96 * 3);
  EXPECT_GT(ffn.at("seconds"), 0);
  EXPECT_THAT(output(bench), ContainsRegex(R"(\| attention +\| +2 \|[^\n]*% of )"));
}

TEST_F(Cli, InspectShowsWhatAFileHoldsAndNeeds) {
  EXPECT_THAT(output({"inspect", model}),
              AllOf(ContainsRegex("llama.block_count +2\n"), ContainsRegex("f32 +21 tensors"),
                    HasSubstr("embed("), HasSubstr("for a context of 512 tokens")));
  EXPECT_THAT(output({"inspect", model, "--all"}), ContainsRegex("output.weight +f32 +287 x 64"));
  const Json facts = Json::parse(output({"inspect", model, "--json", "-c", "64"}));
  EXPECT_EQ(facts["metadata"]["llama.attention.layer_norm_rms_epsilon"], 1e-5);
  EXPECT_EQ(facts["metadata"]["tokenizer.ggml.tokens"]["length"], TinyModel::kVocabulary);
  EXPECT_EQ(facts["tensors"].size(), 21);
  // Tokens, layers, keys and values, heads, their width, and the bytes of an f16.
  EXPECT_EQ(facts["memory"]["cache"], 64 * 2 * 2 * 2 * 32 * 2);
}

TEST_F(Cli, ConvertWritesAFileThatRuns) {
  const std::string small = home / "small.gguf";
  EXPECT_EQ(output({"convert", model, small, "--type", "Q8_0"}), "");
  EXPECT_EQ(gguf::open(small).tensors.at("blk.0.attn_q.weight").format, Format::Q8_0);
  EXPECT_NE(output({"run", small, "-p", "a", "-n", "16", "--temp", "0"}), "");
}

TEST_F(Cli, ListsAnEmptyCache) {
  const Outcome listed = quern({"list"});
  EXPECT_THAT(listed, ends_with_one_line(0, "holds no models"));
}

TEST_F(Cli, DevicesCanTestThemselves) {
  const std::string devices = output({"devices"});
  EXPECT_THAT(devices, StartsWith(device_names().front() + " "));
  for (const std::string& name : device_names()) EXPECT_THAT(devices, HasSubstr(name + " "));
  EXPECT_THAT(output({"selftest", "--small", "--filter", "norm"}),
              ContainsRegex("^[1-9][0-9]* passed, 0 failed\n$"));
}

TEST_F(Cli, SizesAreReadAsUsersSpellThem) {
  const auto room = [&](const std::string& size) {
    const auto facts =
        Json::parse(quern({"inspect", model, "--json", "--device", "cpu", "--memory", size}).out);
    return facts["placement"][0]["room"].get<int64_t>();
  };
  for (const char* size : {"1.5g", "1536M", "1.5 GiB", "1610612736"}) {
    EXPECT_EQ(room(size), room("1G") + (1 << 29)) << size;
  }
  EXPECT_EQ(room("1GB"), room("1000000000B"));
}

}  // namespace
}  // namespace quern::cli
