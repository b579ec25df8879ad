rondo_library(PUBLIC_HEADERS train/train_on.h train/trainer.h)
target_link_libraries(rondo_tools PUBLIC rondo_models rondo_runtime
                      PRIVATE nlohmann_json::nlohmann_json)
