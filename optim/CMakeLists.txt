rondo_library(PUBLIC_HEADERS adamw.h optimizer.h schedule.h)
target_link_libraries(rondo_optim PUBLIC rondo_core PRIVATE hwy::hwy)
