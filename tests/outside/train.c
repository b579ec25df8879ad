/* usage: from_c MODEL DATA */
#include <stdio.h>
#include <stdlib.h>

#include "rondo/tools/train/c_api.h"

static void check(rondo_status status) {
  if (status == RONDO_OK) return;
  fprintf(stderr, "%s\n", rondo_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  rondo_options* options = NULL;
  rondo_model* model = NULL;
  rondo_train_result result = {.size = sizeof result};
  if (argc != 3) return 2;
  check(rondo_options_create(&options));
  check(rondo_options_set(options, "devices", "cpu"));
  check(rondo_options_set(options, "data", argv[2]));
  check(rondo_options_set(options, "eval-data", argv[2]));
  check(rondo_load(argv[1], options, &model));
  check(rondo_train(model, options, &result));
  check(rondo_model_free(model));
  rondo_options_free(options);
  return result.eval_loss < result.initial_eval_loss ? 0 : 1;
}
