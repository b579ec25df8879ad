#include "rondo/models/hub/hub.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <future>
#include <map>
#include <set>

#include "loopback_server.h"
#include "rondo/core/file.h"
#include "rondo/models/hub/options.h"
#include "rondo/tests/support/paths.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using test::HttpReply;
using test::HttpRequest;

#define EXPECT_MENTIONS(message, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, message)

hub::Options options_from(const std::map<std::string, std::string>& variables) {
  return hub::options_from_environment([&](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  });
}

void put(const fs::path& path, std::string_view contents) {
  fs::create_directories(path.parent_path());
  write_file(path, contents);
}

TEST(HubOptions, ComeFromTheEnvironment) {
  const test::TempDir home;
  std::map<std::string, std::string> variables = {{"HOME", home.path()}};
  EXPECT_EQ(options_from(variables).cache, home / ".cache/huggingface/hub");
  variables["XDG_CACHE_HOME"] = home / "x";
  EXPECT_EQ(options_from(variables).cache, home / "x/huggingface/hub");
  variables["HF_HOME"] = "~/h";
  EXPECT_EQ(options_from(variables).cache, home / "h/hub");
  variables["HF_HUB_CACHE"] = home / "c";
  EXPECT_EQ(options_from(variables).cache, home / "c");

  put(home / "h/token", "from_file\n");
  EXPECT_EQ(options_from(variables).token, "from_file");
  variables.insert({{"HF_TOKEN", "from_variable"},
                    {"HF_HUB_OFFLINE", "Yes"},
                    {"HF_ENDPOINT", "https://mirror.invalid/"},
                    {"CURL_CA_BUNDLE", "ca.pem"}});
  const hub::Options options = options_from(variables);
  EXPECT_EQ(options.token, "from_variable");
  EXPECT_TRUE(options.offline);
  EXPECT_EQ(options.endpoint, "https://mirror.invalid");
  EXPECT_EQ(options.ca_bundle, "ca.pem");
  variables["HF_ENDPOINT"] = "mirror.invalid";
  EXPECT_MENTIONS(test::error_of([&] { options_from(variables); }), "HF_ENDPOINT");
}

/// A hub with the one model org/tiny, and an empty cache.
class Hub : public testing::Test {
 protected:
  Hub() {
    setenv("no_proxy", "127.0.0.1", 1);
    for (int i = 0; i < 300; ++i) weights += std::to_string(i) + ",";
    files = {{"config.json", "{}"},
             {"tokenizer.json", "words"},
             {"README.md", "text"},
             {"model.safetensors", weights},
             {"pytorch_model.bin", "pickle"}};
    options = {.cache = folder / "cache", .endpoint = server.url(), .first_pause = {}};
    log.warning = [this](std::string_view message) { warnings += message; };
  }

  static std::string etag(const std::string& bytes) {
    return std::to_string(std::hash<std::string>()(bytes));
  }

  HttpReply answer(const HttpRequest& request) const {
    const std::string listing = "/api/models/org/tiny/revision/";
    if (request.path() == listing + branch || request.path() == listing + commit) {
      std::string list;
      for (const auto& file : files) list += R"({"rfilename": ")" + file.first + "\"},";
      list.pop_back();
      return {.body = R"({"sha": ")" + commit + R"(", "siblings": [)" + list + "]}"};
    }
    for (const auto& [name, bytes] : files) {
      if (fs::path(request.path()) != fs::path("/org/tiny/resolve") / commit / name) continue;
      const std::string range = request.header("Range");
      if (range.empty()) return {200, "ETag: W/\"" + etag(bytes) + "\"\r\n", bytes};
      const std::size_t from = std::stoul(range.substr(6));
      return {206,
              "Content-Range: bytes " + std::to_string(from) + "-" +
                  std::to_string(bytes.size() - 1) + "/*\r\n",
              bytes.substr(from)};
    }
    return {404};
  }

  /// Lets `change` spoil each answer that is about the weights.
  void spoil_weights(const std::function<void(const HttpRequest&, HttpReply&)>& change) {
    server.set_handler([this, change](const HttpRequest& request) {
      HttpReply reply = answer(request);
      if (request.path().ends_with("/model.safetensors")) change(request, reply);
      return reply;
    });
  }

  fs::path resolve(HubFiles wanted = HubFiles::all, const std::string& id = "org/tiny") {
    return hub::resolve_model(id, wanted, log, options);
  }
  template <class E = InputError>
  std::string failure() {
    return test::error_of<E>([this] { resolve(); });
  }

  /// The files fetched since the last call, with the range where one was asked for.
  std::multiset<std::string> fetched() {
    std::multiset<std::string> names;
    for (const HttpRequest& request : server.take_requests()) {
      if (request.is_head() || request.path().starts_with("/api/")) continue;
      const std::string range = request.header("Range");
      names.insert(fs::path(request.path()).filename().string() + (range.empty() ? "" : " ") +
                   range);
    }
    return names;
  }
  using Fetched = std::multiset<std::string>;

  fs::path model_cache() const { return options.cache / "models--org--tiny"; }
  fs::path weights_blob() const { return model_cache() / "blobs" / etag(weights); }

  test::TempDir folder;
  std::string commit = std::string(40, 'a');
  std::string branch = "main";
  std::string weights;
  std::map<std::string, std::string> files;
  std::string warnings;
  Log log;
  hub::Options options;
  test::LoopbackServer server{[this](const HttpRequest& request) { return answer(request); }};
};

TEST_F(Hub, TellsFoldersFromIds) {
  EXPECT_EQ(resolve_model(folder.path(), HubFiles::all, log), folder.path());
  put(folder / "config.json", "{}");
  EXPECT_MENTIONS(test::error_of([&] { resolve(HubFiles::all, folder / "config.json"); }),
                  "is a file");
  for (const char* id :
       {"", "./no_model", "a/b/c", "/no_model", "../no_model", "a/", "a b", "a--b", "a/b?c"}) {
    EXPECT_MENTIONS(test::error_of([&] { resolve(HubFiles::all, id); }), "neither a folder");
  }
  EXPECT_TRUE(server.take_requests().empty());
}

TEST_F(Hub, OfflineNeedsACompleteSnapshot) {
  options.offline = true;
  EXPECT_MENTIONS(failure(), "has no copy");
  const fs::path snapshot = model_cache() / "snapshots" / commit;
  put(model_cache() / "refs/main", commit);
  put(snapshot / "config.json", "{}");
  put(snapshot / "tokenizer_config.json", "{}");
  EXPECT_MENTIONS(test::error_of([&] { resolve(HubFiles::text); }), "lacks tokenizer.json");
  put(snapshot / "tokenizer.json", "{}");
  EXPECT_EQ(resolve(HubFiles::text), snapshot);
  EXPECT_MENTIONS(failure(), "lacks model.safetensors");
  put(snapshot / "model.safetensors.index.json", R"({"weight_map": {"w": "1.safetensors"}})");
  EXPECT_MENTIONS(failure(), "lacks 1.safetensors");
  put(snapshot / "1.safetensors", "1");
  EXPECT_EQ(resolve(), snapshot);
  put(model_cache() / "trees" / (commit + ".json"), R"({"files": {"chat_template.jinja": {}}})");
  EXPECT_MENTIONS(failure(), "lacks chat_template.jinja");
  EXPECT_TRUE(server.take_requests().empty());
}

#if RONDO_CURL

TEST_F(Hub, DownloadsWhatIsWantedIntoTheStandardLayout) {
  const fs::path snapshot = resolve(HubFiles::text);
  EXPECT_EQ(snapshot, model_cache() / "snapshots" / commit);
  EXPECT_EQ(fetched(), (Fetched{"config.json", "tokenizer.json"}));
  EXPECT_EQ(read_file(model_cache() / "refs/main"), commit);

  std::string progress;
  log.download = [&](std::string_view file, std::uint64_t done, std::uint64_t total) {
    progress = std::string(file) + " " + std::to_string(done) + "/" + std::to_string(total);
  };
  EXPECT_EQ(resolve(), snapshot);
  EXPECT_EQ(fetched(), Fetched{"model.safetensors"});
  EXPECT_EQ(progress, "model.safetensors 1090/1090");
  EXPECT_EQ(fs::read_symlink(snapshot / "model.safetensors"), "../../blobs/" + etag(weights));
  EXPECT_EQ(read_file(snapshot / "model.safetensors"), weights);

  fs::remove(weights_blob());
  EXPECT_EQ(read_file(resolve() / "model.safetensors"), weights);
  EXPECT_EQ(warnings, "");
}

TEST_F(Hub, ANewCommitReusesUnchangedBlobs) {
  resolve();
  fetched();
  commit = std::string(40, 'b');
  files["config.json"] = "{ }";
  EXPECT_EQ(read_file(resolve() / "config.json"), "{ }");
  EXPECT_EQ(fetched(), Fetched{"config.json"});
  EXPECT_EQ(read_file(model_cache() / "refs/main"), commit);
}

TEST_F(Hub, FetchesOnlyTheShardsOfTheIndex) {
  files["model.safetensors.index.json"] =
      R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})";
  files["1.safetensors"] = "one";
  EXPECT_MENTIONS(failure(), "names 2.safetensors");
  fetched();
  files["2.safetensors"] = "two";
  resolve();
  EXPECT_EQ(fetched(), (Fetched{"1.safetensors", "2.safetensors"}));
}

TEST_F(Hub, RefusesOtherWeightFormats) {
  files.erase("model.safetensors");
  EXPECT_MENTIONS(failure(), "only safetensors");
}

TEST_F(Hub, ResumesForAsLongAsItGetsFurther) {
  spoil_weights([](const HttpRequest&, HttpReply& reply) { reply.cut_after = 100; });
  EXPECT_EQ(read_file(resolve() / "model.safetensors"), weights);
  const Fetched names = fetched();
  EXPECT_EQ(names.count("model.safetensors"), 1U);
  EXPECT_EQ(names.count("model.safetensors bytes=1000-"), 1U);
}

TEST_F(Hub, GivesUpAndResumesInTheNextRun) {
  spoil_weights([](const HttpRequest&, HttpReply& reply) {
    reply.cut_after = reply.status == 200 ? 500 : 0;
  });
  EXPECT_MENTIONS(failure<Error>(), "run again");
  EXPECT_FALSE(fs::exists(weights_blob()));
  EXPECT_FALSE(fs::exists(model_cache() / "refs/main"));
  fetched();
  spoil_weights([](const HttpRequest&, HttpReply&) {});
  EXPECT_EQ(read_file(resolve() / "model.safetensors"), weights);
  EXPECT_EQ(fetched(), Fetched{"model.safetensors bytes=500-"});
}

TEST_F(Hub, StartsOverWhenTheServerDoesNotHonourTheRange) {
  for (const HttpReply& wrong :
       {HttpReply{200, "", weights}, HttpReply{416},
        HttpReply{206, "Content-Range: bytes 0-1086/*\r\n", weights.substr(0, 1087)}}) {
    fs::remove_all(options.cache);
    put(weights_blob().string() + ".incomplete", "old");
    spoil_weights([wrong](const HttpRequest&, HttpReply& reply) {
      if (reply.status == 206) reply = wrong;
    });
    EXPECT_EQ(read_file(resolve() / "model.safetensors"), weights) << wrong.status;
  }
}

TEST_F(Hub, PublishesNoBlobOfTheWrongSize) {
  for (const std::string& body : {weights + "more", weights.substr(1)}) {
    spoil_weights([body](const HttpRequest& request, HttpReply& reply) {
      if (!request.is_head()) reply = {.body = body};
    });
    EXPECT_MENTIONS(failure<Error>(), "bytes");
    EXPECT_FALSE(fs::exists(weights_blob()));
  }
}

TEST_F(Hub, PublishesNoBlobWithTheWrongHash) {
  files["model.safetensors"] = "abc";
  // From sha256sum and `git hash-object`.
  for (const std::string hash : {"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
                                 "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f"}) {
    const auto serve = [&](const char* body) {
      spoil_weights([=](const HttpRequest&, HttpReply& reply) {
        reply = {200, "ETag: \"" + hash + "\"\r\n", body};
      });
    };
    fs::remove_all(options.cache);
    serve("abd");
    EXPECT_MENTIONS(failure<Error>(), "hash");
    EXPECT_FALSE(fs::exists(model_cache() / "blobs" / hash));
    serve("abc");
    put(model_cache() / "blobs" / (hash + ".incomplete"), "xyz");
    EXPECT_EQ(read_file(resolve() / "model.safetensors"), "abc");
  }
}

TEST_F(Hub, FetchesABranchOrACommit) {
  branch = "refs%2Fpr%2F3";
  const fs::path snapshot = resolve(HubFiles::text, "org/tiny@refs/pr/3");
  EXPECT_EQ(read_file(model_cache() / "refs/refs/pr/3"), commit);
  EXPECT_FALSE(fs::exists(model_cache() / "refs/main"));
  EXPECT_EQ(resolve(HubFiles::all, "org/tiny@" + commit), snapshot);
  server.take_requests();
  EXPECT_EQ(resolve(HubFiles::all, "org/tiny@" + commit), snapshot);
  EXPECT_TRUE(server.take_requests().empty());
  EXPECT_MENTIONS(test::error_of([&] { resolve(HubFiles::all, "org/tiny@../x"); }), "neither");
  for (const auto& [code, cause] :
       {std::pair("RevisionNotFound", "no such branch"), {"GatedRepo", "accept its terms"}}) {
    server.set_handler([header = std::string(code)](const HttpRequest&) {
      return HttpReply{401, "X-Error-Code: " + header + "\r\n"};
    });
    EXPECT_MENTIONS(failure(), cause);
  }
  options.offline = true;
  EXPECT_EQ(resolve(HubFiles::all, "org/tiny@refs/pr/3"), snapshot);
}

TEST_F(Hub, WaitsAsLongAsABusyHubAsks) {
  struct Waiting {};
  log.warning = [&](std::string_view message) {
    warnings = message;
    throw Waiting();
  };
  for (const char* header : {"Retry-After: 55\r\n", "RateLimit: \"api\";r=0;t=55\r\n"}) {
    server.set_handler([header](const HttpRequest&) { return HttpReply{429, header}; });
    EXPECT_THROW(resolve(), Waiting);
    EXPECT_MENTIONS(warnings, "trying again in 55 s");
  }
}

TEST_F(Hub, AFolderMayLinkOnlyToItselfAndToTheCache) {
  const fs::path snapshot = resolve();
  const fs::path shared = options.cache / "blobs/aa" / std::string(64, 'a');
  put(shared, weights);
  fs::remove(weights_blob());
  fs::create_symlink(shared, weights_blob());
  EXPECT_EQ(resolve_model(snapshot, HubFiles::all, log), snapshot);
  const fs::path model = folder / "model";
  put(model / "kept/config.json", "{}");
  put(model / "model.safetensors.index.json", R"({"weight_map": {"a": "sub/a.bin"}})");
  put(folder / "private/a.bin", "secret");
  fs::create_symlink("kept/config.json", model / "config.json");
  fs::create_symlink("../private", model / "notes");
  for (const auto& [name, target] : {std::pair("vocab.json", "../private/a.bin"),
                                     {"sub", "../private"},
                                     {"additional_chat_templates", "../private"}}) {
    EXPECT_EQ(resolve_model(model, HubFiles::all, log), model);
    fs::create_symlink(target, model / name);
    EXPECT_MENTIONS(test::error_of([&] { resolve_model(model, HubFiles::all, log); }),
                    "leads outside");
    setenv("RONDO_TRUST_LINKS", "1", 1);
    EXPECT_EQ(resolve_model(model, HubFiles::all, log), model);
    unsetenv("RONDO_TRUST_LINKS");
    fs::remove(model / name);
  }
}

TEST_F(Hub, TheTokenStaysWithTheEndpoint) {
  test::LoopbackServer store([this](const HttpRequest&) {
    return HttpReply{200, "ETag: other\r\n", weights};
  });
  spoil_weights([&](const HttpRequest&, HttpReply& reply) {
    reply = {302, "Location: " + store.url() + "/x\r\nX-Linked-Etag: \"" + etag(weights) + "\"\r\n",
             "moved"};
  });
  options.token = "hf_secret";
  resolve();
  EXPECT_EQ(read_file(weights_blob()), weights);
  for (const HttpRequest& request : server.take_requests()) {
    EXPECT_EQ(request.header("Authorization"), "Bearer hf_secret");
  }
  const std::vector<HttpRequest> elsewhere = store.take_requests();
  EXPECT_EQ(elsewhere.size(), 2U);
  for (const HttpRequest& request : elsewhere) EXPECT_EQ(request.header("Authorization"), "");

  options.token = "hf_secret\r\nX-Extra: 1";
  const std::string message = failure();
  EXPECT_MENTIONS(message, "line break");
  EXPECT_EQ(message.find("secret"), message.npos);
  EXPECT_TRUE(server.take_requests().empty());
}

TEST_F(Hub, FollowsARenamedModelButNoLoopOrOtherScheme) {
  server.set_handler([this](const HttpRequest& request) {
    std::string path = request.path();
    const std::size_t at = path.find("/old/");
    if (at != path.npos) return HttpReply{307, "Location: " + path.replace(at, 4, "/org") + "\r\n"};
    return request.header("Authorization").empty() ? HttpReply{401} : answer(request);
  });
  options.token = "hf_secret";
  EXPECT_EQ(read_file(resolve(HubFiles::all, "old/tiny") / "model.safetensors"), weights);

  server.set_handler([](const HttpRequest&) { return HttpReply{302, "Location: /again\r\n"}; });
  EXPECT_MENTIONS(failure<Error>(), "redirects more than");
  const std::string location = "Location: file://" + (folder / "local").string() + "\r\n";
  server.set_handler([=](const HttpRequest&) { return HttpReply{302, location}; });
  EXPECT_MENTIONS(failure<Error>(), "not https");
}

TEST_F(Hub, NamesFromTheServerStayInsideTheCache) {
  spoil_weights(
      [](const HttpRequest&, HttpReply& reply) { reply.headers = "ETag: ../../../out\r\n"; });
  EXPECT_MENTIONS(failure<Error>(), "no valid ETag");
  files["model.safetensors.index.json"] = R"({"weight_map": {"a": "../../../../out.safetensors"}})";
  files["../../../../out.safetensors"] = "out";
  EXPECT_MENTIONS(failure(), "not the name of a safetensors file");
  commit = "../../../out";
  EXPECT_MENTIONS(failure<Error>(), "no valid commit");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Hub, ExplainsRefusalsWithoutRetrying) {
  const std::map<int, std::string> remedies = {
      {401, "set HF_TOKEN"}, {403, "accept its terms"}, {404, "check the id"}};
  for (const auto& entry : remedies) {
    server.set_handler([entry](const HttpRequest&) { return HttpReply{entry.first}; });
    const std::string message = failure();
    EXPECT_MENTIONS(message, entry.second);
    EXPECT_MENTIONS(message, "no folder 'org/tiny', and as a hub id");
    EXPECT_EQ(server.take_requests().size(), 1U);
  }
}

TEST_F(Hub, FallsBackOnACompleteSnapshotOnly) {
  const fs::path snapshot = resolve(HubFiles::text);
  for (const HttpReply& broken : {HttpReply{503}, HttpReply{.body = "cut", .cut_after = 0}}) {
    server.set_handler([broken](const HttpRequest&) { return broken; });
    server.take_requests();
    warnings.clear();
    EXPECT_EQ(resolve(HubFiles::text), snapshot);
    EXPECT_MENTIONS(warnings, "using the cached copy");
    EXPECT_MENTIONS(failure<Error>(), "lacks model.safetensors");
    EXPECT_EQ(std::ssize(server.take_requests()), 1 + options.attempts);
  }
}

TEST_F(Hub, TwoCallersDownloadAFileOnce) {
  auto other = std::async(std::launch::async, [this] { return resolve(); });
  const fs::path snapshot = resolve();
  EXPECT_EQ(other.get(), snapshot);
  EXPECT_EQ(fetched(), (Fetched{"config.json", "model.safetensors", "tokenizer.json"}));
}

TEST_F(Hub, FetchesTheTemplateForTools) {
  const char* name = "additional_chat_templates/tool_use.jinja";
  files[name] = "tools";
  const fs::path path = resolve(HubFiles::text) / name;
  EXPECT_EQ(read_file(path), "tools");
  EXPECT_EQ(fs::read_symlink(path), "../../../blobs/" + etag("tools"));
}

#endif

}  // namespace
}  // namespace rondo
