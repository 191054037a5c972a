// What jinja2 cannot judge: origins, limits and messages. tests/oracle holds the language to it.
#include <gmock/gmock.h>

#include "support/errors.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/json.h"
#include "text/jinja/parser.h"

namespace quern::jinja {
namespace {

// The output, with what came from the request between « and ».
std::string run(const std::string& source,
                Limits limits = {.steps = 2'000'000, .memory = 64 << 20}) {
  const Body body = parse(source);
  const Sandbox sandbox(limits);
  const Text text = render(body, parse_json(R"({"u": " é<b>,c ", "d": {"k": "v"}, "n": 7,
                                                "f": "<%s|{}>"})"));
  std::string marked;
  bool inside = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if ((text.origins()[i] != kFromTemplate) != inside) marked += (inside = !inside) ? "«" : "»";
    marked += text.view()[i];
  }
  return inside ? marked + "»" : marked;
}

std::string times(int count, const std::string& text) {
  std::string out;
  while (count-- > 0) out += text;
  return out;
}

using Cases = std::initializer_list<std::pair<std::string, std::string>>;

TEST(Jinja, EveryByteKeepsItsOrigin) {
  for (const auto& [expression, marked] : Cases{
           {"'<' + u + '>'", "<« é<b>,c »>"},
           {"'<' ~ n ~ d.k", "<7«v»"},
           {"('ab' + u)[1:5]", "b« é<»"},
           {"('ab' + d.k)[::-1] ~ u[1]", "«v»ba«é»"},
           {"(u + 'x,y').split(',')[1]", "«c »x"},
           {"(u + 'x y').rsplit(none, 1)[0]", "« é<b>,c »x"},
           {"('x' + u).partition('<') | join('-')", "x« é»-«<»-«b>,c »"},
           {"('a\\n' + d.k).splitlines() | join", "a«v»"},
           {"u.replace('b', '|x|')", "« é<»|x|«>,c »"},
           {"'<a>' | replace('a', d.k)", "<«v»>"},
           {"(u + 'x ') | trim", "«é<b>,c »x"},
           {"('ß' + u) | upper", "SS« É<B>,C »"},
           {"(d.k + 'a') * 2", "«v»a«v»a"},
           {"d.k.join(['a', 'b'])", "a«v»b"},
           {"d | list | first", "«k»"},
           {"d | tojson", R"(«{"k": "v"}»)"},
           {"['a', d.k] | tojson", R"(«["»a«", "v"]»)"},
           {"d", "«{'k': 'v'}»"},
           {"'<%s%3s>' % (d.k, d.k)", "<«v  v»>"},
           {"'<{}{x:>2}>'.format('a', x=d.k)", "<a« v»>"},
           {"(f % 'a').format('b')", "«<»a«|»b«>»"},
           {"'a'.rjust(2, d.k)", "«v»a"},
           {"('a\\n' + d.k) | indent(1)", "a«\n v»"},
           {"strftime_now(d.k)", "«v»"},
       }) {
    EXPECT_EQ(run("{{ " + expression + " }}"), marked) << expression;
  }
  EXPECT_EQ(run("{% macro m(x) %}<{{ x }}>{% endmacro %}{% set s | upper %}{{ m(d.k) }}{% endset %}"
                "{% for c in s %}{{ c }}{% endfor %}"),
            "<«V»>");
}

TEST(Jinja, ByteOrderMarkAndLineEndsChangeNothing) {
  EXPECT_EQ(run("\xEF\xBB\xBF  {% if n %}\r\na\r\n{{ 'b\r\nc' }}\r{% endif %}\r\nd\r\n"),
            "a\nb\nc\nd");
}

TEST(Jinja, ErrorsNameTheLineAndTheCause) {
  for (const auto& [source, cause] : Cases{
           {"\n\n{{ n | shout }}", R"(line 3: the filter "shout" is unknown)"},
           {"{{ [1] | map('shout') }}", R"(line 1: the filter "shout" is unknown)"},
           {"{# \n #}{{ n is loud }}", R"(line 2: the test "loud" is unknown)"},
           {"\n{{ u.shout() }}",
            R"(line 2: expected a function or a method, but got the undefined "shout")"},
           {"{{ 'a\n' +\n gone.b }}", R"(line 3: cannot take "b" of the undefined "gone")"},
           {"{{ u | trim(side=1) }}", R"(unexpected argument "side")"},
           {"{% include 'x' %}", R"(line 1: the tag "include" is unknown)"},
           {"{% if n %}\n", R"(expected "endif", but found the end)"},
           {"{% break %}", "break is outside a loop"},
           {"{{ 'a }}", "a string is never closed"},
           {"{{ n ", "a tag is never closed"},
           {"\n\xFF", "line 2: the text is not UTF-8"},
           {"{{ raise_exception('no\\n' + d.k) }}", R"(the template says "no\nv")"},
           {"{{ 1 // 0 }}", "division by zero"},
           {"{{ 2 ** 64 }}", "outgrows 64 bits"},
           {"{{ (-9223372036854775807 - 1) // -1 }}", "outgrows 64 bits"},
           {"{{ '%c' % 60 }}", "is not supported"},
       }) {
    EXPECT_THAT([&] { run(source); }, refuses(cause)) << source;
  }
}

TEST(Jinja, NoTemplateHangsOrExhaustsTheProcess) {
  const std::string ns = "{% set ns = namespace(x=[1], s='a') %}";
  const auto loop = [](int count, const std::string& body) {
    return fmt::format("{{% for _ in range({}) %}}{}{{% endfor %}}", count, body);
  };
  for (const auto& [source, limit] : Cases{
           {"{{ " + times(50'000, "(") + times(50'000, ")") + " }}", "64 levels of nesting"},
           {"{{ " + times(50'000, "not ") + "1 }}", "64 levels of nesting"},
           {"{{ " + times(50'000, "-") + "1 }}", "64 levels of nesting"},
           {"{{ d" + times(50'000, ".k") + " }}", "64 levels of nesting"},
           {"{{ u" + times(50'000, "|trim") + " }}", "64 levels of nesting"},
           {"{% set " + times(50'000, "(") + times(50'000, ")") + " %}", "64 levels of nesting"},
           {times(20'000, "{% if n %}"), "64 levels of nesting"},
           {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "512 levels of recursion"},
           {"{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "512 levels of recursion"},
           {ns + "{% set ns.x = ns %}{{ ns }}", "512 levels of recursion"},
           {ns + loop(100'000, "{% set ns.x = [ns.x] %}") + "{{ ns.x | tojson }}", "recursion"},
           {"{{ range(10 ** 12) }}", "limit of 100000"},
           {loop(100'000, loop(100'000, "")), "steps"},
           {ns + loop(60, "{% set ns.x = [ns.x, ns.x] %}") + "{{ ns.x }}", "steps"},
           {"{% set s = 'a' * 100000 %}" + loop(100'000, "{{ 'b' in s }}"), "steps"},
           {"{{ 'a' * 10 ** 15 }}", "steps"},
           {"{{ 'a'.center(10 ** 15) }}", "steps"},
           {ns + loop(60, "{% set ns.s = ns.s + ns.s %}"), "limit of"},
           {"{{ '%999999999d' % 1 }}", "is not supported"},
       }) {
    EXPECT_THAT([&] { run(source); }, refuses(limit)) << source.substr(0, 100);
  }
  EXPECT_THAT([&] { run("{{ [0] * 10 ** 15 }}", {.memory = 1 << 20}); },
              refuses("1.0 MiB of memory"));
}

TEST(Jinja, LongFlatTemplatesAreNotDeep) {
  EXPECT_EQ(run("{{ 0" + times(20'000, " + 1") + " }}"), "20000");
  EXPECT_EQ(run("{% if 0 %}" + times(20'000, "{% elif 0 %}") + "{% else %}end{% endif %}"), "end");
}

TEST(Jinja, FreedMemoryCountsNoLonger) {
  EXPECT_EQ(
      run("{% set s = 'a' * 10000 %}{% for _ in range(1000) %}{% set t = s + s %}{% endfor %}.",
          {.memory = 1 << 20}),
      ".");
}

}  // namespace
}  // namespace quern::jinja
