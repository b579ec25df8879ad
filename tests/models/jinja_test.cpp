#include <gmock/gmock.h>

#include <random>

#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/models/text/jinja/from_json.h"
#include "rondo/models/text/jinja/template.h"
#include "rondo/tests/support/paths.h"

namespace rondo::jinja {
namespace {

using testing::HasSubstr;

std::time_t reference_time() {
  std::tm noon{.tm_hour = 12, .tm_mday = 15, .tm_mon = 0, .tm_year = 2025 - 1900, .tm_isdst = -1};
  return std::mktime(&noon);
}

std::string render(const std::string& source, const Json& given = Json::object()) {
  Variables variables;
  for (const auto& [name, value] : given.items()) variables[name] = from_json(value);
  return Template(source, "chat.jinja").render(variables, reference_time()).text;
}

std::string render_error(const std::string& source, const Json& variables = Json::object()) {
  return test::error_of([&] { render(source, variables); });
}

std::string repeated(const std::string& text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

Json own_cases() { return read_json_object(test::fixtures_dir() / "text/jinja_cases.json"); }

TEST(Jinja, RendersTheLanguageAsTransformersDoes) {
  const Json fixture = own_cases();
  ASSERT_FALSE(fixture["cases"].empty());
  for (const Json& expected : fixture["cases"]) {
    const std::string source = expected["template"];
    SCOPED_TRACE(source);
    if (expected.contains("error")) {
      EXPECT_THAT(render_error(source, fixture["variables"]), HasSubstr("chat.jinja, line 1: "));
    } else {
      EXPECT_EQ(render(source, fixture["variables"]), expected["text"].get<std::string>());
    }
  }
}

TEST(Jinja, RendersRealTemplatesAsTransformersDoes) {
  const auto folder = test::shared_dir() / "reference/text";
  SKIP_WITHOUT(folder);
  const Json templates = read_json_object(folder / "chat_cases.json");
  ASSERT_FALSE(templates.empty());
  for (const auto& [name, cases] : templates.items()) {
    const std::string source = read_file(folder / "templates" / (name + ".jinja"));
    for (const Json& expected : cases) {
      SCOPED_TRACE(name + " " + expected["name"].get<std::string>());
      Json variables = expected["variables"];
      for (const char* key : {"messages", "tools", "add_generation_prompt"}) {
        variables[key] = expected[key];
      }
      for (const char* key : {"bos_token", "eos_token"}) {
        if (!expected[key].is_null()) variables[key] = expected[key];
      }
      if (expected.contains("error")) {
        EXPECT_THAT(render_error(source, variables),
                    testing::EndsWith(": " + expected["error"].get<std::string>()));
      } else {
        EXPECT_EQ(render(source, variables), expected["text"].get<std::string>());
      }
    }
  }
}

TEST(Jinja, FormatsTheCallersTime) {
  EXPECT_EQ(render("{{ strftime_now('%d %b %Y %H:%M') }}"), "15 Jan 2025 12:00");
}

TEST(Jinja, RefusesWhatItLacksByNameAndLine) {
  EXPECT_EQ(render_error("a\n\n{{ x | wordwrap }}"),
            "chat.jinja, line 3: the filter 'wordwrap' is not supported");
  EXPECT_EQ(render_error("{# a\n#}{% include 'x' %}"),
            "chat.jinja, line 2: the tag 'include' is not supported");
  EXPECT_EQ(render_error("\n{{ 'a'.zfill(2) }}"),
            "chat.jinja, line 2: the method 'zfill' of a 'str' is not supported");
  EXPECT_THAT(render_error("{{ x is escaped }}"), HasSubstr("the test 'escaped'"));
  EXPECT_THAT(render_error("{{ [1] | map('round') | list }}"), HasSubstr("the filter 'round'"));
  EXPECT_THAT(render_error("{{ lipsum() }}"), HasSubstr("'lipsum' is undefined"));
  EXPECT_THAT(render_error("{{ 2 ** 63 }}"), HasSubstr("64 bits"));
  EXPECT_THAT(render_error("\xFF"), HasSubstr("not UTF-8"));
}

TEST(Jinja, BoundsDepth) {
  for (const char* opening : {"(", "[", "not ", "-", "1 + ", "x.", "1 if 0 else "}) {
    EXPECT_THAT(render_error("{{ " + repeated(opening, 50'000) + "x }}"), HasSubstr("nested over"));
  }
  EXPECT_THAT(render_error(repeated("{% if 1 %}", 50'000)), HasSubstr("nested over"));
  EXPECT_THAT(render_error("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"),
              HasSubstr("recurses over"));
  EXPECT_THAT(render_error("{% set n = namespace(x=1) %}{% for i in range(9999) %}"
                           "{% set n.x = [n.x] %}{% endfor %}"),
              HasSubstr("nested over"));
}

TEST(Jinja, BoundsWorkAndSize) {
  const std::string loop = "{% set n = namespace(x='ab') %}{% for i in range(99999) %}";
  EXPECT_THAT(render_error(loop + "{% for j in range(99999) %}{% endfor %}{% endfor %}"),
              HasSubstr("limit of work"));
  for (const char* body : {"{% set n.x = n.x ~ n.x %}", "{% set n.x = [n.x, n.x] %}",
                           "{{ 'ab' * 10 ** 15 }}", "{{ [1] | tojson(indent=10 ** 12) }}"}) {
    EXPECT_THAT(render_error(loop + body + "{% endfor %}"), HasSubstr("over the limit")) << body;
  }
  EXPECT_THAT(render_error(loop + std::string(1000, 'a') + "{% endfor %}"), HasSubstr("64.0 MiB"));
}

TEST(Jinja, RendersOrRefusesDamagedTemplates) {
  const Json fixture = own_cases();
  const Json& cases = fixture["cases"];
  std::mt19937 random(1);
  int rendered = 0;
  constexpr int kTrials = 4000;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string source = cases[random() % cases.size()]["template"];
    const std::string donor = cases[random() % cases.size()]["template"];
    const std::string patch = donor.substr(random() % donor.size()).substr(0, random() % 8);
    const std::size_t at = random() % source.size();
    try {
      render(source.replace(at, random() % 4, patch), fixture["variables"]);
      ++rendered;
    } catch (const InputError& error) {
      ASSERT_THAT(error.what(), testing::StartsWith("chat.jinja, line ")) << source;
    }
  }
  EXPECT_GT(rendered, 0);
  EXPECT_LT(rendered, kTrials);
}

}  // namespace
}  // namespace rondo::jinja
