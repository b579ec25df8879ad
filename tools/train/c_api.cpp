#include "rondo/tools/train/c_api.h"

#include <cxxabi.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>

#include "rondo/core/check.h"
#include "rondo/runtime/device_list.h"
#include "rondo/tools/train/job.h"
#include "rondo/tools/train/set_flag.h"
#include "rondo/tools/train/stop.h"

struct rondo_options {
  rondo::TrainOptions run;
  rondo::GenerateOptions generation;  // but for its job and seed
  rondo::Log log;
};

struct rondo_model {
  rondo::CausalLm model;
  std::atomic<bool> is_busy = false;
};

namespace rondo {
namespace {

constexpr double kAbsent = std::numeric_limits<double>::quiet_NaN();

// An array, so that reporting a lack of memory needs none.
thread_local char last_error[4096];

rondo_status report(rondo_status status, std::string_view message) {
  std::size_t length = std::min(message.size(), sizeof(last_error) - 1);
  while (length > 0 && length < message.size() && (message[length] & 0xC0) == 0x80)
    --length;  // not within a character
  last_error[message.copy(last_error, length)] = '\0';
  return status;
}

rondo_status guarded(const std::function<void()>& action) {
  try {
    action();
    return report(RONDO_OK, "");
  } catch (const Cancelled& error) {
    return report(RONDO_CANCELLED, error.what());
  } catch (const InputError& error) {
    return report(RONDO_INPUT_ERROR, error.what());
  } catch (const OutOfMemory& error) {
    return report(RONDO_OUT_OF_MEMORY, error.what());
  } catch (const DeviceError& error) {
    return report(RONDO_DEVICE_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return report(RONDO_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(RONDO_ERROR, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // a callback called pthread_exit, as Python does at shutdown; glibc aborts without this
  } catch (...) {
    return report(RONDO_ERROR, "a callback threw an exception");
  }
}

// By reference, so that nothing is allocated outside the guard.
template <class Action>
rondo_status call(const Action& action) {
  return guarded(std::cref(action));
}

template <class T>
T* required(T* pointer, const char* name) {
  RONDO_CHECK(pointer != nullptr, "`{}` is NULL", name);
  return pointer;
}

std::string required_path(const char* path, const char* name) {
  RONDO_CHECK(*required(path, name) != '\0', "`{}` is empty", name);
  return path;
}

// A copy, so that a callback may change or free them.
rondo_options copy_of(const rondo_options* options) {
  return options != nullptr ? *options : rondo_options();
}

rondo_options for_loaded_model(const rondo_options* options) {
  rondo_options copy = copy_of(options);
  copy.run.job.map_weights.clear();
  return copy;
}

/// Has a model to itself.
class Use {
 public:
  explicit Use(rondo_model* model) : handle_(*required(model, "model")) { claim(handle_); }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() { handle_.is_busy = false; }

  static void claim(rondo_model& handle) {
    RONDO_CHECK(!handle.is_busy.exchange(true),
                "the model is in use by another call. Wait for that to return.");
  }
  CausalLm& model() const { return handle_.model; }

 private:
  rondo_model& handle_;
};

// `first_size` is that of the struct's first release, which is the least that a caller can have.
void check_size(std::size_t size, std::size_t first_size) {
  constexpr std::size_t kMostBytes = 4096;
  RONDO_CHECK(size >= first_size && size <= kMostBytes,
              "the result's `size` is {}. Set it to the struct's sizeof before the call.", size);
}

template <class Result>
void fill(Result* target, Result values) {
  if (target == nullptr) return;
  values.size = std::min(target->size, sizeof(Result));
  std::memcpy(target, &values, values.size);
}

}  // namespace
}  // namespace rondo

using namespace rondo;

const char* rondo_last_error() { return last_error; }

const char* rondo_version() { return RONDO_VERSION; }

rondo_status rondo_options_create(rondo_options** options) {
  return call([&] {
    *required(options, "options") = nullptr;
    *options = new rondo_options();
  });
}

void rondo_options_free(rondo_options* options) { delete options; }

rondo_status rondo_options_set(rondo_options* options, const char* name, const char* value) {
  return call([&] {
    rondo_options& all = *required(options, "options");
    set_flag(all.run, required(name, "name"), required(value, "value"), &all.generation);
    // The later takes the other's place, since nothing unsets an option.
    if (std::string_view(name) == "prompt") all.generation.input_ids.clear();
    if (std::string_view(name) == "input-ids") all.generation.prompt.reset();
  });
}

rondo_status rondo_options_set_rows(rondo_options* options, const char* name,
                                    const char* const* rows, size_t count) {
  return call([&] {
    TrainOptions& run = required(options, "options")->run;
    const std::string_view which = required(name, "name");
    RONDO_CHECK(which == "data" || which == "eval-data",
                "`name` is '{}': expected data or eval-data", which);
    RONDO_CHECK(count > 0, "`count` is 0: give at least one row");
    Rows copies;
    for (size_t i = 0; i < count; ++i) {
      RONDO_CHECK(required(rows, "rows")[i] != nullptr, "`rows[{}]` is NULL", i);
      copies.add_json(rows[i]);
    }
    (which == "data" ? run.job.data : run.eval_data).clear();
    (which == "data" ? run.job.rows : run.eval_rows) = std::move(copies);
  });
}

rondo_status rondo_options_on_log(rondo_options* options, rondo_log_callback callback, void* user) {
  return call([&] {
    Log& log = required(options, "options")->log = {};
    if (callback == nullptr) return;
    const auto at = [&](std::int32_t level) {
      return [=](std::string_view message) { callback(user, level, std::string(message).c_str()); };
    };
    log = {.info = at(RONDO_LOG_INFO), .warning = at(RONDO_LOG_WARNING)};
  });
}

rondo_status rondo_options_on_step(rondo_options* options, rondo_step_callback callback,
                                   void* user) {
  return call([&] {
    auto& on_step = required(options, "options")->run.on_step = nullptr;
    if (callback == nullptr) return;
    on_step = [=](const StepReport& from) {
      const rondo_step step{.size = sizeof(rondo_step),
                            .step = from.step,
                            .total_steps = from.total_steps,
                            .tokens = from.tokens,
                            .loss = from.loss,
                            .grad_norm = from.grad_norm,
                            .lr = from.lr,
                            .tokens_per_second = from.tokens_per_second,
                            .seconds_left = from.seconds_left,
                            .skipped = from.skipped ? 1 : 0};
      callback(user, &step);
    };
  });
}

rondo_status rondo_options_on_text(rondo_options* options, rondo_text_callback callback,
                                   void* user) {
  return call([&] {
    auto& on_text = required(options, "options")->generation.on_text = nullptr;
    if (callback == nullptr) return;
    on_text = [=](std::int64_t index, std::string_view piece) {
      callback(user, index, std::string(piece).c_str(), piece.size());
    };
  });
}

rondo_status rondo_options_on_generation(rondo_options* options, rondo_generation_callback callback,
                                         void* user) {
  return call([&] {
    auto& on_result = required(options, "options")->generation.on_result = nullptr;
    if (callback == nullptr) return;
    on_result = [=](const Generation& from) {
      const rondo_generation generation{.size = sizeof(rondo_generation),
                                        .index = from.index,
                                        .prompt_tokens = from.prompt_tokens,
                                        .ids = from.ids.data(),
                                        .id_count = from.ids.size(),
                                        .text = from.text.c_str(),
                                        .text_size = from.text.size(),
                                        .has_stopped = from.has_stopped ? 1 : 0};
      callback(user, &generation);
    };
  });
}

rondo_status rondo_options_should_stop(rondo_options* options, rondo_stop_callback callback,
                                       void* user) {
  return call([&] {
    auto& should_stop = required(options, "options")->run.job.should_stop = nullptr;
    if (callback != nullptr) should_stop = [=] { return callback(user) != 0; };
  });
}

rondo_status rondo_load(const char* folder_or_id, const rondo_options* options,
                        rondo_model** model) {
  return call([&] {
    *required(model, "model") = nullptr;
    const std::string source = required_path(folder_or_id, "folder_or_id");
    const rondo_options given = copy_of(options);
    const TrainOptions& run = given.run;
    const DType dtype =
        run.job.dtype ? *run.job.dtype : resolve_devices(run.job.runtime.devices).default_dtype();
    Stop stop(run.job.should_stop);
    CausalLm loaded = stop.while_downloading(given.log, [&](const Log& log) {
      return load_causal_lm(source,
                            {.dtype = dtype,
                             .from_scratch = run.from_scratch,
                             .seed = run.seed,
                             .log = log,
                             .trainable = run.job.quantize == Quantize::none || has_adapter(run),
                             .map_weights = run.job.map_weights,
                             .adapter = run.job.adapter,
                             .lora = run.lora,
                             .quantize = run.job.quantize,
                             .add_tokens = run.add_tokens});
    });
    *model = new rondo_model{std::move(loaded)};
  });
}

rondo_status rondo_model_free(rondo_model* model) {
  return call([&] {
    if (model != nullptr) Use::claim(*model);
    delete model;
  });
}

rondo_status rondo_train(rondo_model* model, const rondo_options* options,
                         rondo_train_result* result) {
  return call([&] {
    const Use use(model);
    if (result != nullptr)
      check_size(result->size, offsetof(rondo_train_result, eval_loss) + sizeof(double));
    fill(result, {.loss = kAbsent, .initial_eval_loss = kAbsent, .eval_loss = kAbsent});
    const rondo_options given = for_loaded_model(options);
    const TrainResult trained = train(use.model(), given.run, given.log);
    fill(result, {.steps = trained.steps,
                  .skipped_steps = trained.skipped_steps,
                  .tokens = trained.tokens,
                  .loss = trained.loss,
                  .initial_eval_loss = trained.initial_eval_loss.value_or(kAbsent),
                  .eval_loss = trained.eval_loss.value_or(kAbsent)});
    if (trained.cancelled) fail<Cancelled>("cancelled after step {}", trained.steps);
  });
}

rondo_status rondo_evaluate(rondo_model* model, const rondo_options* options,
                            rondo_eval_result* result) {
  return call([&] {
    const Use use(model);
    check_size(required(result, "result")->size,
               offsetof(rondo_eval_result, loss) + sizeof(double));
    fill(result, {.loss = kAbsent});
    const rondo_options given = for_loaded_model(options);
    const EvalResult found = evaluate(use.model(), given.run.job, given.log);
    fill(result, {.tokens = found.tokens, .label_tokens = found.label_tokens, .loss = found.loss});
  });
}

rondo_status rondo_generate(rondo_model* model, const rondo_options* options) {
  return call([&] {
    const Use use(model);
    rondo_options given = for_loaded_model(options);
    GenerateOptions& generation = given.generation;
    generation.job = given.run.job;
    generation.seed = given.run.seed;
    if (generation.prompt || !generation.input_ids.empty()) {
      generation.job.data.clear();
      generation.job.rows = {};
      generation.job.more_data.clear();
    }
    generate(use.model(), generation, given.log);
  });
}

rondo_status rondo_save(rondo_model* model, const char* folder, const rondo_options* options) {
  return call([&] {
    const Use use(model);
    use.model().save(required_path(folder, "folder"), copy_of(options).run.save_dtype);
  });
}
