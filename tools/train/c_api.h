/* Rondo's C API: load a language model, train it, evaluate it, generate with it and save it. It is
 * C99.
 *
 * It only ever grows: by functions, option names, statuses, log levels, and members at the end of
 * structs. So a program keeps working with any later librondo.so.0.
 *
 * Strings are UTF-8, end with a zero, and are copied. Any thread may call any function, but options
 * must not be changed while another thread passes them to a call. Callbacks run on the thread that
 * made the call, and must return: no longjmp. What they are given is valid until then.
 */
#ifndef RONDO_TOOLS_TRAIN_C_API_H
#define RONDO_TOOLS_TRAIN_C_API_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Treat a status that you do not know as RONDO_ERROR. */
typedef int32_t rondo_status;
enum {
  RONDO_OK = 0,
  RONDO_ERROR = 1,
  /* An argument, an option, a file or a row is wrong. */
  RONDO_INPUT_ERROR = 2,
  RONDO_OUT_OF_MEMORY = 3,
  RONDO_DEVICE_ERROR = 4,
  RONDO_CANCELLED = 5
};

/* Why this thread's last call failed, or "" if it succeeded. Valid until its next call. */
const char* rondo_last_error(void);
/* Such as "0.1.0". */
const char* rondo_version(void);

/* Each struct starts with its size in bytes. The library sets that of a step or a generation. You
 * set that of a result, to sizeof; the library writes no further, and leaves there how much it has
 * filled in. */

typedef struct rondo_step {
  size_t size;
  int64_t step; /* from 1 */
  int64_t total_steps;
  int64_t tokens;
  double loss;
  double grad_norm; /* before clipping */
  double lr;
  double tokens_per_second;
  double seconds_left;
  int64_t skipped; /* 1 if the loss or the gradient was not finite, so nothing was applied */
} rondo_step;

typedef struct rondo_train_result {
  size_t size;
  int64_t steps;
  int64_t skipped_steps;
  int64_t tokens;
  double loss;              /* of the last step; NaN if there was none */
  double initial_eval_loss; /* NaN without that evaluation */
  double eval_loss;
} rondo_train_result;

typedef struct rondo_eval_result {
  size_t size;
  int64_t tokens;
  int64_t label_tokens;
  double loss; /* the mean over the label tokens */
} rondo_eval_result;

typedef struct rondo_generation {
  size_t size;
  int64_t index; /* its prompt's place among the rows, from 0 */
  int64_t prompt_tokens;
  const int32_t* ids; /* the new tokens, with the stop token if one came */
  size_t id_count;
  const char* text; /* without the stop token. It may have zeros in it. */
  size_t text_size;
  int64_t has_stopped; /* 1 if it ended with a stop token, 0 at "max-new-tokens" */
} rondo_generation;

/* Options. One set can serve every call, each of which takes what applies to it. In place of
 * options, NULL gives the defaults. */
typedef struct rondo_options rondo_options;

rondo_status rondo_options_create(rondo_options** options);
/* NULL is allowed. */
void rondo_options_free(rondo_options* options);

/* `name` is a flag of `rondo train` or `rondo generate` without its dashes, such as "lr", and
 * `value` what would follow it. A switch takes "true" or "false". */
rondo_status rondo_options_set(rondo_options* options, const char* name, const char* value);
/* Sets "data" or "eval-data" to rows in memory, each a JSON object like a line of a file. */
rondo_status rondo_options_set_rows(rondo_options* options, const char* name,
                                    const char* const* rows, size_t count);

enum { RONDO_LOG_INFO = 0, RONDO_LOG_WARNING = 1 };
typedef void (*rondo_log_callback)(void* user, int32_t level, const char* message);
typedef void (*rondo_step_callback)(void* user, const rondo_step* step);
/* A piece of the text for the prompt `index`, in whole characters. */
typedef void (*rondo_text_callback)(void* user, int64_t index, const char* piece, size_t size);
typedef void (*rondo_generation_callback)(void* user, const rondo_generation* generation);
/* Asked after each step, each batch of an evaluation and each new token, and now and then while
 * downloading and reading data. Anything but 0 cancels the call. */
typedef int32_t (*rondo_stop_callback)(void* user);

/* A callback of NULL removes the one that was set. */
rondo_status rondo_options_on_log(rondo_options* options, rondo_log_callback callback, void* user);
rondo_status rondo_options_on_step(rondo_options* options, rondo_step_callback callback,
                                   void* user);
rondo_status rondo_options_on_text(rondo_options* options, rondo_text_callback callback,
                                   void* user);
rondo_status rondo_options_on_generation(rondo_options* options, rondo_generation_callback callback,
                                         void* user);
rondo_status rondo_options_should_stop(rondo_options* options, rondo_stop_callback callback,
                                       void* user);

/* A model in host memory. It takes one call at a time: another, from a callback or from a second
 * thread, is refused. It holds devices and threads only during a call. */
typedef struct rondo_model rondo_model;

/* Loads a Hugging Face folder or a hub id, with the options' "adapter", "quantize", "map-weights"
 * and LoRA. `*model` is NULL after a failure. */
rondo_status rondo_load(const char* folder_or_id, const rondo_options* options,
                        rondo_model** model);
/* NULL is allowed. */
rondo_status rondo_model_free(rondo_model* model);

/* Trains in place on "data", with a new optimizer. It writes files only if "out" is set. After
 * RONDO_CANCELLED, the model has every step that `result` counts. `result` may be NULL. */
rondo_status rondo_train(rondo_model* model, const rondo_options* options,
                         rondo_train_result* result);
/* On "data". */
rondo_status rondo_evaluate(rondo_model* model, const rondo_options* options,
                            rondo_eval_result* result);
/* For "prompt" or "input-ids", or without those, for "data". The results go to the callbacks. */
rondo_status rondo_generate(rondo_model* model, const rondo_options* options);
/* Writes a folder that transformers loads, or if the model has an adapter, one that PEFT does. */
rondo_status rondo_save(rondo_model* model, const char* folder, const rondo_options* options);

#ifdef __cplusplus
}
#endif

#endif
